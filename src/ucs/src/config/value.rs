//! The syntax of values. An error is the cause in words; the caller adds the name and the place.

use std::{fmt, ops::RangeInclusive, time::Duration};

use super::suggest;
use crate::log::Level;

pub(super) type Parsed<T> = Result<T, String>;

/// The most names that one `prefix[first-last]suffix` may stand for.
const MAX_RANGE: u32 = 1024;

/// A choice among named things, such as transports or devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AllowList {
    #[default]
    All,
    Only(Vec<String>),
    Except(Vec<String>),
}

impl AllowList {
    /// Whether it allows the thing for which `is_meant` accepts a word.
    pub fn allows(&self, is_meant: impl Fn(&str) -> bool) -> bool {
        match self {
            Self::All => true,
            Self::Only(words) => words.iter().any(|word| is_meant(word)),
            Self::Except(words) => !words.iter().any(|word| is_meant(word)),
        }
    }
}

impl fmt::Display for AllowList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Only(names) => f.write_str(&names.join(",")),
            Self::Except(names) => write!(f, "^{}", names.join(",")),
        }
    }
}

/// A quantity, or one of the two words that may stand for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Amount<T> {
    Auto,
    Inf,
    Of(T),
}

impl<T> Amount<T> {
    /// The quantity, `auto` for "auto", or `None` for "inf".
    pub(super) fn finite(self, auto: T) -> Option<T> {
        match self {
            Self::Auto => Some(auto),
            Self::Inf => None,
            Self::Of(value) => Some(value),
        }
    }

    /// The quantity, `inf` for "inf", or `None` for "auto".
    pub(super) fn chosen(self, inf: T) -> Option<T> {
        match self {
            Self::Auto => None,
            Self::Inf => Some(inf),
            Self::Of(value) => Some(value),
        }
    }
}

/// Drops surrounding space and one pair of quotes, which `docker --env-file` and editors leave in.
pub(super) fn unquote(text: &str) -> &str {
    let text = text.trim();
    [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')]
        .into_iter()
        .find_map(|(open, close)| {
            let inner = text.strip_prefix(open)?.strip_suffix(close)?;
            (!inner.contains([open, close])).then_some(inner.trim())
        })
        .unwrap_or(text)
}

/// The items of a comma-separated list, without the empty ones.
pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(unquote).filter(|item| !item.is_empty())
}

pub(super) fn allow_list(text: &str) -> Parsed<AllowList> {
    let (except, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
    let mut names = Vec::new();
    for item in items(text) {
        // `^a,^b` plainly means `^a,b`; `a,^b` has no plain meaning.
        let item = item.strip_prefix('^').filter(|_| except).unwrap_or(item).trim_start();
        if item.contains('^') {
            return Err("'^' goes before the whole list, and excludes all of it".into());
        }
        if item.contains(|c: char| c.is_whitespace() || c == ';') {
            return Err("separate the names with commas".into());
        }
        if let Some(c) = item.chars().find(|c| !c.is_ascii_graphic() || "\"'=".contains(*c)) {
            return Err(format!("{c:?} cannot be part of a name"));
        }
        expand_range(item, &mut names)?;
    }
    match (names.iter().any(|name| name.eq_ignore_ascii_case("all")), except) {
        (true, false) if names.len() == 1 => Ok(AllowList::All),
        (true, _) => Err("'all' must stand alone".into()),
        (false, true) => Ok(AllowList::Except(names)),
        (false, false) => Ok(AllowList::Only(names)),
    }
}

/// Appends the names that `eth[0-3]` stands for, or a plain name itself.
fn expand_range(item: &str, names: &mut Vec<String>) -> Parsed<()> {
    let Some((prefix, rest)) = item.split_once('[') else {
        names.extend((!item.is_empty()).then(|| item.to_owned()));
        return Ok(());
    };
    let range = || {
        let (range, suffix) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let (first, last) = (first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
        (last.checked_sub(first)? < MAX_RANGE && !suffix.contains('['))
            .then_some((first..=last, suffix))
    };
    let (range, suffix) = range().ok_or_else(|| {
        format!("expected one rising range of at most {MAX_RANGE} names, such as eth[0-3]")
    })?;
    names.extend(range.map(|number| format!("{prefix}{number}{suffix}")));
    Ok(())
}

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    const YES: [&str; 5] = ["yes", "y", "on", "true", "1"];
    const NO: [&str; 5] = ["no", "n", "off", "false", "0"];
    let is = |word: &&str| word.eq_ignore_ascii_case(text);
    match (YES.iter().any(is), NO.iter().any(is)) {
        (false, false) => Err(expected("yes or no", text, YES.into_iter().chain(NO))),
        (yes, _) => Ok(yes),
    }
}

pub(super) fn level(text: &str) -> Parsed<Level> {
    let found = Level::ALL.into_iter().find(|level| level.name().eq_ignore_ascii_case(text));
    found.ok_or_else(|| {
        let names = Level::ALL.map(Level::name);
        expected(&format!("one of {}", names.join(", ")), text, names)
    })
}

pub(super) fn count(text: &str, range: RangeInclusive<u32>) -> Parsed<Amount<u32>> {
    amount(text, text.parse().ok().filter(|count| range.contains(count)), || {
        format!("a whole number from {} to {}", range.start(), range.end())
    })
}

pub(super) fn size(text: &str) -> Parsed<Amount<usize>> {
    let bytes = || {
        let (number, unit) = number_and_unit(text);
        let scale: usize = match unit.as_str() {
            "" | "b" => 1,
            "k" | "kb" | "kib" => 1 << 10,
            "m" | "mb" | "mib" => 1 << 20,
            "g" | "gb" | "gib" => 1 << 30,
            "t" | "tb" | "tib" => 1 << 40,
            _ => return None,
        };
        if let Ok(whole) = number.parse::<usize>() {
            return whole.checked_mul(scale);
        }
        // Without a unit, `8.192` is more likely a grouped number than a fraction of a byte.
        let bytes = number.parse::<f64>().ok().filter(|_| scale > 1)? * scale as f64;
        (0.0..usize::MAX as f64).contains(&bytes).then_some(bytes as usize)
    };
    amount(text, bytes(), || "a size such as 8192, 64K or 1.5M, or auto or inf".into())
}

pub(super) fn time(text: &str) -> Parsed<Amount<Duration>> {
    let duration = || {
        let (number, unit) = number_and_unit(text);
        let nanoseconds = match unit.as_str() {
            "h" => 3600e9,
            "m" | "min" => 60e9,
            "" | "s" | "sec" => 1e9,
            "ms" => 1e6,
            "us" | "µs" => 1e3,
            "ns" => 1.0,
            _ => return None,
        } * number.parse::<f64>().ok()?;
        (1.0..u64::MAX as f64)
            .contains(&nanoseconds)
            .then(|| Duration::from_nanos(nanoseconds.round() as u64))
    };
    amount(text, duration(), || "a time above zero such as 10s, 500ms or 2m, or auto or inf".into())
}

/// `None` leaves the choice to the kernel.
pub(super) fn port_range(text: &str) -> Parsed<Option<RangeInclusive<u16>>> {
    let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
    match (first.trim().parse::<u16>(), last.trim().parse::<u16>()) {
        (Ok(0), Ok(0)) => Ok(None),
        (Ok(first), Ok(last)) if first <= last => Ok(Some(first.max(1)..=last)),
        _ => Err("expected 0, a port, or a rising range of ports such as 20000-20100".into()),
    }
}

/// The sizes for peers on this host and on others, from `X` or `intra:X,inter:Y`.
pub(super) fn intra_and_inter(text: &str) -> Parsed<[Amount<usize>; 2]> {
    const KEYS: [&str; 2] = ["intra", "inter"];
    let (mut keyed, mut both) = ([None; 2], None);
    for item in items(text) {
        let (slot, value) = match item.split_once(':') {
            None => (&mut both, item),
            Some((key, value)) => {
                let key = key.trim();
                let index = KEYS.iter().position(|known| known.eq_ignore_ascii_case(key));
                let index = index.ok_or_else(|| expected("intra: or inter:", key, KEYS))?;
                (&mut keyed[index], value.trim())
            }
        };
        if slot.replace(size(value)?).is_some() {
            return Err("expected one size without separators, or intra:SIZE,inter:SIZE".into());
        }
    }
    Ok(keyed.map(|size| size.or(both).unwrap_or(Amount::Auto)))
}

fn number_and_unit(text: &str) -> (&str, String) {
    let number = text.trim_end_matches(char::is_alphabetic);
    (number.trim_end(), text[number.len()..].to_ascii_lowercase())
}

fn amount<T>(text: &str, value: Option<T>, syntax: impl Fn() -> String) -> Parsed<Amount<T>> {
    match value {
        Some(value) => Ok(Amount::Of(value)),
        None if text.eq_ignore_ascii_case("auto") => Ok(Amount::Auto),
        None if text.eq_ignore_ascii_case("inf") => Ok(Amount::Inf),
        None => Err(expected(&syntax(), text, ["auto", "inf"])),
    }
}

fn expected<'a>(syntax: &str, text: &str, words: impl IntoIterator<Item = &'a str>) -> String {
    match suggest(text, words) {
        Some(word) => format!("expected {syntax}; did you mean {word}?"),
        None => format!("expected {syntax}"),
    }
}
