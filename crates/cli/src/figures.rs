//! Writes figures as people read them.

/// `value` to three significant figures, or more if it is 1000 or above.
pub fn figure(value: f64) -> String {
    let decimals = [99.95, 9.995].iter().filter(|&&bound| value.abs() < bound).count();
    format!("{value:.decimals$}")
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    format!("{} {}", figure(value), units[unit])
}

/// A size exactly, in the largest unit that divides it.
pub fn show_size(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(4) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

/// An amount of memory, rounded.
pub fn show_bytes(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// A rate a second in powers of 1000, of bytes if `unit` is `B`.
pub fn show_rate(rate: f64, unit: &str) -> String {
    format!("{}{unit}/s", scaled(rate, 1000.0, &["", "k", "M", "G", "T"]))
}

/// A time given in nanoseconds.
pub fn show_time(ns: f64) -> String {
    scaled(ns, 1000.0, &["ns", "us", "ms", "s"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_across_units() {
        assert_eq!([9.994, 999.6, 12_345.0].map(show_time), ["9.99 ns", "1.00 us", "12.3 us"]);
        assert_eq!([0, 1025, 3 << 20].map(show_size), ["0 B", "1025 B", "3 MiB"]);
    }
}
