mod model;
mod ring;
