//! The `drainline` command.

fn main() -> std::process::ExitCode {
    drainline_cli::main()
}
