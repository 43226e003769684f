//! Numbers as people type them. Each parser fits clap's `value_parser`.

use std::collections::BTreeSet;
use std::time::Duration;

/// Linux's largest `NR_CPUS` on x86-64. It keeps a range such as `0-4000000000` from filling memory.
const MOST_CPUS: u32 = 8192;

/// A count: `1000000`, `1_000_000`, `1,000,000`, `1M` or `2.5k`.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let unit = |suffix: &str| match suffix {
        "" => Some(1),
        "k" => Some(1_000),
        "m" => Some(1_000_000),
        "g" | "b" => Some(1_000_000_000),
        "t" => Some(1_000_000_000_000),
        _ => None,
    };
    scaled(text, unit).ok_or_else(|| "expected a whole count, such as 1000000, 1,000,000 or 1M".to_owned())
}

/// A size in bytes: `4096`, `64M`, `64MB` or `64MiB`. All units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let unit = |suffix: &str| {
        let letter = suffix.strip_suffix("ib").or(suffix.strip_suffix('b')).unwrap_or(suffix);
        ["", "k", "m", "g", "t"].iter().position(|known| *known == letter).map(|power| 1 << (10 * power))
    };
    scaled(text, unit).ok_or_else(|| "expected a size, such as 4096, 64M or 64MiB".to_owned())
}

/// A hex address, with or without `0x`.
pub fn parse_address(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16)
        .map_err(|_| "expected a hex address, such as 0x401000".to_owned())
}

/// A length of time with its unit: `10s`, `1.5 ms` or `2m 30s`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Upper case would turn minutes into months.
    humantime::parse_duration(&text.trim().to_lowercase().replace(['µ', 'μ'], "u"))
        .map_err(|_| "expected a time with its unit, such as 10s, 500ms or 20us".to_owned())
}

/// CPUs as sysfs lists them: `0,2-3`.
pub fn parse_cpus(text: &str) -> Result<BTreeSet<u32>, String> {
    let number = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < MOST_CPUS);
    let ranges = text.split(',').map(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
    });
    let ranges: Vec<_> = ranges.collect::<Option<_>>().ok_or("expected CPUs' numbers, such as 0,2-3")?;
    Ok(ranges.into_iter().flatten().collect())
}

/// Reads a decimal number and its suffix, whose factor `unit` gives. The result must be a whole number.
fn scaled(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    // "1,5M" may mean one and a half, and "1.000" a thousand: neither is guessed.
    let misplaced_separator = whole.split([',', ' ']).skip(1).any(|group| group.len() != 3);
    if misplaced_separator || (suffix.is_empty() && !fraction.is_empty()) {
        return None;
    }
    // Without floating point, `2.5k` is 25 times 1000, divided by 10.
    let digits: u128 = (whole.replace([',', '_', ' '], "") + fraction).parse().ok()?;
    let value = digits.checked_mul(unit(suffix)?.into())?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    if value.is_multiple_of(divisor) { (value / divisor).try_into().ok() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_read_the_same_however_they_are_typed() {
        for text in ["1000000", "1_000_000", "1,000,000", "1 000 000", "1M", "1m", " 1 M ", "1000k", "0.001G"]
        {
            assert_eq!(parse_count(text), Ok(1_000_000), "{text}");
        }
    }

    #[test]
    fn ambiguous_counts_are_refused() {
        for text in ["", "M", "1,5M", "1.000", "1.0005k", "-1", "1x", "99999999999999999999"] {
            assert!(parse_count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_list_of_cpus_has_numbers_and_ranges() {
        assert_eq!(parse_cpus(" 5, 0 - 2,1\n"), Ok([0, 1, 2, 5].into()));
        assert!(["", "2-1", "0-4000000000", "a"].iter().all(|text| parse_cpus(text).is_err()));
    }

    #[test]
    fn sizes_addresses_and_times() {
        for text in ["64M", "64MiB", "64 mb", "65536K", "67108864"] {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        for text in ["0x40AbC0", "40abc0", "0X40ABC0"] {
            assert_eq!(parse_address(text), Ok(0x40_abc0), "{text}");
        }
        for text in ["1500us", "1.5ms", "1.5 MS", "1500µs"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_micros(1500)), "{text}");
        }
        assert!(parse_duration("5").is_err());
    }
}
