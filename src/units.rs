//! Reads sizes, counts and times as people type them. It is public for the project's own command, and is not covered
//! by semantic versioning.
//!
//! Text with two plausible meanings is refused with both spelled out, never guessed at.

use std::time::Duration;

/// Splits `1.5 MiB` into its number, without separators, and its unit in lower case. A refusal shows `examples`.
fn split_unit(text: &str, examples: &str) -> Result<(String, String), String> {
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let digits = number.trim_end().replace('_', "");
    if digits.starts_with('-') {
        return Err(format!("{text:?} is negative"));
    }
    if !digits.parse().is_ok_and(f64::is_finite) {
        return Err(format!("{text:?} is not a number; write it like {examples}"));
    }
    Ok((digits, text[number.len()..].to_lowercase()))
}

/// `digits` times `scale`, which must come out whole.
fn whole(text: &str, digits: &str, scale: u64) -> Result<u64, String> {
    let value = digits.parse::<f64>().map_err(|error| error.to_string())? * scale as f64;
    if value >= (1u64 << 53) as f64 {
        Err(format!("{text:?} is too large"))
    } else if (value - value.round()).abs() > value * f64::EPSILON * 2.0 {
        Err(format!("{text:?} is not a whole number"))
    } else if scale == 1 && digits.split_once('.').is_some_and(|(_, tail)| tail == "000") {
        Err(format!("{text:?} is ambiguous; write it without the point"))
    } else {
        Ok(value.round() as u64)
    }
}

/// A number of bytes. `K`, `M`, `G` and `T` are powers of 1024.
pub fn size(text: &str) -> Result<usize, String> {
    let (digits, unit) = split_unit(text, "4096, 4K or 1.5 GiB")?;
    let power = |prefix: &str| ["k", "m", "g", "t"].iter().position(|&p| p == prefix);
    let scale = if matches!(&*unit, "" | "b" | "byte" | "bytes") {
        1
    } else if let Some(power) = power(unit.trim_end_matches("ib").trim_end_matches('i')) {
        1024 << (10 * power)
    } else if let Some(power) = unit.strip_suffix('b').and_then(power) {
        let prefix = unit[..1].to_uppercase();
        return Err(format!(
            "{text:?} is ambiguous; write {digits}{prefix}iB for powers of 1024, or {digits}e{} for powers of 1000",
            3 * (power + 1)
        ));
    } else {
        return Err(format!("{text:?} has an unknown unit; use B, KiB, MiB or GiB"));
    };
    Ok(whole(text, &digits, scale)? as usize)
}

/// A number of things, which may be 0. `k`, `M` and `G` are powers of 1000.
pub fn count(text: &str) -> Result<u64, String> {
    let groups: Vec<_> = text.trim().split([',', ' ']).collect();
    let joined = if is_grouped(&groups) { groups.concat() } else { text.to_owned() };
    let (digits, unit) = split_unit(&joined, "100, 20k or 1e6")?;
    let scale = match &*unit {
        "" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        _ => return Err(format!("{text:?} has an unknown unit; a count takes k, M or G")),
    };
    whole(text, &digits, scale)
}

/// Whether `groups` could be one number split at its thousands.
pub fn is_grouped(groups: &[&str]) -> bool {
    let digits = |group: &&str| group.bytes().all(|byte| byte.is_ascii_digit());
    let [first, rest @ ..] = groups else { return false };
    groups.iter().all(digits)
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && !rest.is_empty()
        && rest.iter().all(|group| group.len() == 3)
}

/// A time with its unit, from a nanosecond to a day.
pub fn duration(text: &str) -> Result<Duration, String> {
    let (digits, unit) = split_unit(text, "250ms or 1.5s")?;
    let scale = match &*unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000_000,
        "min" | "mins" | "minute" | "minutes" => 60_000_000_000,
        "h" | "hour" | "hours" => 3_600_000_000_000,
        _ => return Err(format!("{text:?} needs one of the units ns, us, ms, s, min and h")),
    };
    Some(Duration::from_nanos(whole(text, &digits, scale)?))
        .filter(|time| !time.is_zero() && time.as_secs() <= 86_400)
        .ok_or_else(|| format!("{text:?} must be more than nothing and at most a day"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_mebibyte_is_read_alike() {
        for text in
            ["1M", "1m", "1 MiB", "1mib", "1Mi", "1_048_576", " 1024k ", "1048576 B", "1.0M"]
        {
            assert_eq!(size(text), Ok(1 << 20), "{text}");
        }
        assert_eq!((size("1.5K"), size("1e6")), (Ok(1536), Ok(1_000_000)));
    }

    #[test]
    fn counts_are_decimal() {
        for text in ["1e6", "1E6", "1M", "1000k", "1_000_000", "1,000,000", "1 000 000", "1e+06"] {
            assert_eq!(count(text), Ok(1_000_000), "{text}");
        }
        assert_eq!(count("1.1k"), Ok(1100));
    }

    #[test]
    fn a_time_needs_its_unit() {
        assert_eq!(duration("1.5 ms"), Ok(Duration::from_micros(1500)));
        for text in ["1h", "60 mins", "3600 Seconds"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(3600)), "{text}");
        }
        assert!(["10", "0s", "1m"].into_iter().all(|text| duration(text).is_err()));
        assert!(duration("1,5s").unwrap_err().contains("1.5s"));
    }
}
