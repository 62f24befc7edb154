//! One line of a program's log, such as `[rank 1] step 7: process memory 230 MB of 512 MB`.
//!
//! A size is named by the words for memory that stand next to it. The rest of the line may differ
//! from one line to the next.

use crate::input::series::columns::FREE;
use crate::input::text::number::{SizeUnit, time_unit_ns};
use crate::input::text::words;

/// These say that a size is one of memory.
const MEMORY: [&str; 20] = [
    "memory",
    "mem",
    "rss",
    "ram",
    "vram",
    "heap",
    "resident",
    "uss",
    "pss",
    "hwm",
    "maxrss",
    "footprint",
    "allocated",
    "alloc",
    "reserved",
    "used",
    "usage",
    "using",
    "uses",
    "cached",
];
/// After one of these first ones, a number needs no unit to be a size.
const PLAIN_MEMORY: usize = 12;
/// These say whose memory it is, or when.
const QUALIFIERS: [&str; 24] = [
    "process",
    "gpu",
    "cuda",
    "cpu",
    "host",
    "device",
    "system",
    "container",
    "cgroup",
    "peak",
    "max",
    "current",
    "active",
    "shared",
    "physical",
    "set",
    "size",
    "working",
    "torch",
    "python",
    "native",
    "before",
    "after",
    "vm",
];
/// These make it something other than the memory in use.
const ASIDE: [&str; 18] = [
    "limit",
    "total",
    "capacity",
    "quota",
    "free",
    "freed",
    "available",
    "avail",
    "remaining",
    "swap",
    "virtual",
    "vms",
    "vsz",
    "delta",
    "diff",
    "increase",
    "increased",
    "change",
];
const NOT_MEMORY: [&str; 15] = [
    "disk",
    "file",
    "download",
    "downloaded",
    "downloading",
    "upload",
    "uploaded",
    "wrote",
    "read",
    "sent",
    "received",
    "saved",
    "checkpoint",
    "storage",
    "network",
];
const FILLERS: [&str; 10] =
    ["is", "was", "of", "at", "now", "in", "by", "the", "about", "currently"];
/// Each has the word that goes before its number in a series' name.
const OWNERS: [(&str, &str); 7] = [
    ("rank", "rank"),
    ("worker", "worker"),
    ("node", "node"),
    ("pid", "pid"),
    ("gpu", "GPU"),
    ("cuda", "GPU"),
    ("device", "GPU"),
];
const NAMED_OWNERS: [&str; 4] = ["container", "pod", "host", "service"];
/// The best first.
const STEPS: [&str; 6] = ["step", "iteration", "iter", "batch", "epoch", "round"];
const CLOCKS: [&str; 5] = ["t", "ts", "timestamp", "elapsed", "uptime"];
const MOST_TOKENS: usize = 400;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Token<'a> {
    Word(&'a str),
    Number(&'a str),
    Mark(char),
}
use Token::{Mark, Number, Word};

/// What a size is of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// A file, a limit or a change.
    Other,
    Unstated,
    Free,
    Memory,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Size {
    /// In lower case, such as `process memory`.
    pub name: String,
    pub subject: Subject,
    /// Its number and its unit.
    pub text: String,
    /// The second size in `230 MB of 512 MB`, or the one that the line calls its limit or its total.
    pub limit: String,
    /// Such as `rank 1`. Empty if the line does not say.
    pub owner: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Line {
    pub sizes: Vec<Size>,
    /// These two are empty if the line does not say.
    pub step: String,
    /// A time that is a number, as in `elapsed=12.5s`.
    pub clock: String,
}

/// Each token, and whether it touches the one before.
fn tokens(line: &str) -> (Vec<Token<'_>>, Vec<bool>) {
    let (mut rest, mut all) = (line, (Vec::new(), Vec::new()));
    while let Some(first) = rest.trim_start().chars().next().filter(|_| all.0.len() < MOST_TOKENS) {
        all.1.push(!rest.starts_with(char::is_whitespace));
        rest = rest.trim_start();
        let (bytes, is_digit) = (rest.as_bytes(), first.is_ascii_digit());
        let is_number = |&at: &usize| {
            let leads_digit = bytes.get(at + 1).is_some_and(u8::is_ascii_digit);
            bytes[at].is_ascii_digit() || b".,".contains(&bytes[at]) && leads_digit
        };
        let (text, after) = rest.split_at(if is_digit {
            (0..bytes.len()).take_while(is_number).count()
        } else if first.is_alphabetic() {
            rest.find(|c: char| !c.is_alphabetic() && c != '_').unwrap_or(rest.len())
        } else {
            first.len_utf8()
        });
        all.0.push(match first.is_alphabetic() {
            true => Word(text),
            false if is_digit => Number(text),
            false => Mark(first),
        });
        rest = after;
    }
    all
}

fn is_among(word: &str, list: &[&str]) -> bool {
    list.iter().any(|own| word.eq_ignore_ascii_case(own))
}

/// What stands between a name and its value.
fn is_glue(token: &Token) -> bool {
    matches!(token, Mark(':' | '=' | '#' | '(' | ')' | '[' | '"' | '\'' | '~' | '>'))
}

/// The words that name a size, from the nearest outward, and a unit that is among them.
fn name_from<'a>(near: impl Iterator<Item = &'a Token<'a>>) -> (Vec<Vec<String>>, Option<String>) {
    let (mut name, mut unit) = (Vec::new(), None);
    let lists = [&MEMORY[..], &QUALIFIERS, &ASIDE, &NOT_MEMORY];
    for token in
        near.filter(|token| !is_glue(token) && !matches!(token, Mark(']' | '.' | '-'))).take(8)
    {
        let Word(word) = token else { break };
        let mut parts = words(word);
        if let Some(own) = parts.pop_if(|last| SizeUnit::parse(last).is_some()) {
            // A unit that comes later belongs to the size before this one.
            if !name.is_empty() {
                break;
            }
            unit = Some(own);
        }
        if parts.iter().any(|part| lists.iter().any(|list| is_among(part, list))) {
            name.push(parts);
        } else if !parts.iter().all(|part| is_among(part, &FILLERS)) {
            break;
        }
    }
    (name, unit)
}

fn subject_of(name: &[String]) -> Subject {
    let has = |list: &[&str]| name.iter().any(|word| is_among(word, list));
    // `total memory used` is in use, and `total memory` is not.
    let is_aside = has(&ASIDE[2..])
        || has(&["limit"])
        || has(&["total"]) && !has(&MEMORY[12..]) && !has(&["rss"]);
    // Go's `TotalAlloc` counts all that was ever allocated.
    let is_sum = name == ["total", "alloc"];
    match has(&MEMORY) {
        true if has(&FREE) && !has(&NOT_MEMORY) && !has(&["swap", "total"]) => Subject::Free,
        _ if is_aside || is_sum || has(&NOT_MEMORY) => Subject::Other,
        true => Subject::Memory,
        false => Subject::Unstated,
    }
}

struct Tokens<'a> {
    all: Vec<Token<'a>>,
    touches: Vec<bool>,
}

impl<'a> Tokens<'a> {
    /// The unit after the number at `at`. A lone letter must touch it, as in `1.2G`.
    fn unit(&self, at: usize) -> Option<&'a str> {
        let Word(word) = *self.all.get(at + 1)? else { return None };
        let is_letter =
            self.touches[at + 1] && word.len() == 1 && SizeUnit::of_cell(word).is_some();
        let is_rate = matches!(self.all[at + 2..], [Mark('/'), Word(_), ..])
            || matches!(self.all.get(at + 2), Some(Number(_))) && self.touches[at + 2];
        ((is_letter || SizeUnit::parse(word).is_some()) && !is_rate).then_some(word)
    }

    /// The size that begins at `at`, and where it ends. `taken` tokens belong to earlier sizes.
    fn size(&self, at: usize, taken: usize) -> Option<(Size, usize)> {
        let Number(number) = self.all[at] else { return None };
        if self.touches[at]
            && matches!(self.all[..at].last(), Some(Word(_) | Mark('+' | '-' | '/')))
        {
            return None;
        }
        let own_unit = self.unit(at);
        let mut end = at + 1 + usize::from(own_unit.is_some());
        let (mut unit, mut limit) = (own_unit.map(str::to_owned), String::new());
        if let [Mark('/') | Word("of" | "OF"), Number(most), ..] = self.all[end..]
            && let Some(its_unit) = self.unit(end + 1)
        {
            (limit, end) = (format!("{most} {its_unit}"), end + 3);
            unit.get_or_insert(its_unit.to_owned());
        }
        // In `GPU 0: 230 MB` and `memory of rank 1: 230 MB`, the name lies beyond a number.
        let is_owners =
            |index: usize| matches!(self.all[index], Number(_)) && self.owner(index).is_some();
        let near =
            (taken..at).rev().filter(|&index| !is_owners(index)).map(|index| &self.all[index]);
        let near =
            near.filter(|token| !matches!(token, Word(word) if is_among(word, &["rank", "pid"])));
        let (before, named_unit) = name_from(near);
        let mut name: Vec<String> = before.into_iter().rev().flatten().collect();
        if unit.is_none() {
            let is_named = named_unit.is_some()
                || name.last().is_some_and(|last| is_among(last, &MEMORY[..PLAIN_MEMORY]));
            let is_other = match self.all.get(end) {
                Some(Word(word)) => self.touches[end] || time_unit_ns(word).is_some(),
                Some(Mark(mark)) => "%/:".contains(*mark),
                other => other.is_some(),
            };
            if !is_named || is_other || is_owners(at) || subject_of(&name) < Subject::Free {
                return None;
            }
        }
        // In `memory: 724 MB free` the last word is the name's, and in `1 GB free: 2 GB` it is not.
        let is_left = matches!(self.all.get(end), Some(Word(word)) if is_among(word, &FREE));
        let next = self.all.iter().skip(end + 1).find(|token| !is_glue(token));
        if subject_of(&name) == Subject::Unstated || is_left && !matches!(next, Some(Number(_))) {
            let after = self.all[end..].iter().take_while(|token| matches!(token, Word(_)));
            let more = name_from(after).0;
            // Words that lead up to the next size are that one's.
            let leads = self.all[end..].iter().skip(more.len()).find(|token| !is_glue(token));
            if !matches!(leads, Some(Number(_))) || !name.is_empty() || at == taken {
                end += more.len();
                name.extend(more.into_iter().flatten());
            }
        }
        let subject = subject_of(&name);
        if subject < Subject::Free && own_unit.is_some_and(|unit| unit.len() == 1) {
            return None;
        }
        if name.is_empty() && limit.is_empty() {
            let last = self.all[taken..at].iter().rfind(|token| !is_glue(token));
            name.extend(
                last.into_iter()
                    .flat_map(|token| if let Word(own) = token { words(own) } else { Vec::new() }),
            );
        }
        let text = format!("{number} {}", unit.or(named_unit).unwrap_or_default());
        let (name, text) = (name.join(" "), text.trim().to_owned());
        Some((Size { name, subject, text, limit, owner: self.owners_of(at) }, end))
    }

    /// The word before the token at `at`, past any colon or the like.
    fn key(&self, at: usize) -> Option<&'a str> {
        match self.all[..at].iter().rev().take(4).find(|token| !is_glue(token))? {
            Word(word) => word.trim_end_matches('_').rsplit('_').next(),
            _ => None,
        }
    }

    /// The owner that the token at `at` names: `rank 1`, `cuda:0`, `pod=api` or syslog's `app[42]:`.
    fn owner(&self, at: usize) -> Option<String> {
        let key = self.key(at)?;
        match self.all[at] {
            Number(number) if number.parse::<u32>().is_ok() && self.unit(at).is_none() => {
                let is_pid = matches!(self.all[at - 1..], [Mark('['), _, Mark(']'), Mark(':'), ..])
                    && self.touches[at - 1];
                let known = OWNERS.iter().find(|owner| key.eq_ignore_ascii_case(owner.0));
                let is_share = self.all.get(at + 1) == Some(&Mark('%'));
                let word = known.map(|owner| owner.1).or(is_pid.then_some("pid"));
                word.filter(|_| !is_share).map(|word| format!("{word} {number}"))
            }
            Word(_) if is_among(key, &NAMED_OWNERS) && self.all[at - 1] == Mark('=') => {
                let joined = (at..self.all.len()).take_while(|&own| own == at || self.touches[own]);
                let parts = joined.map_while(|own| match self.all[own] {
                    Word(text) | Number(text) => Some(text),
                    Mark(mark) => ["-", "."].into_iter().find(|own| own.starts_with(mark)),
                });
                Some(parts.collect())
            }
            _ => None,
        }
    }

    /// Whose the size at `at` is. Of two owners of one kind, as in `GPU 0: 1 GB, GPU 1: 2 GB`, it is
    /// the last one's before it.
    fn owners_of(&self, at: usize) -> String {
        let mut owners: Vec<String> = Vec::new();
        for (place, owner) in (0..self.all.len()).filter_map(|own| Some((own, self.owner(own)?))) {
            let kind = owner.split_inclusive(' ').next().unwrap_or_default();
            match owners.iter().position(|other| other.starts_with(kind)) {
                Some(same) if place < at => owners[same] = owner,
                Some(_) => {}
                None => owners.push(owner),
            }
        }
        owners.join(" ")
    }

    /// The number that follows one of `keys`, the first key before the others, and its place.
    fn value_of(&self, keys: &[&str]) -> Option<(usize, &'a str)> {
        keys.iter().find_map(|wanted| {
            self.all.iter().enumerate().find_map(|(at, token)| match token {
                Number(number) if self.key(at)?.eq_ignore_ascii_case(wanted) => Some((at, *number)),
                _ => None,
            })
        })
    }
}

impl Line {
    /// `None` if it has no size.
    pub fn parse(text: &str) -> Option<Line> {
        let (all, touches) = tokens(text);
        let (tokens, mut sizes) = (Tokens { all, touches }, Vec::<Size>::new());
        let (mut at, mut taken) = (0, 0);
        while at < tokens.all.len() {
            at += 1;
            let Some((size, end)) = tokens.size(at - 1, taken) else { continue };
            // Sizes side by side are a row of a table, whose heading says what they are.
            if matches!(tokens.all[end - 1..], [Word(unit), Number(_), ..] if SizeUnit::of_cell(unit).is_some())
                && tokens.unit(end).is_some()
            {
                return None;
            }
            sizes.push(size);
            (at, taken) = (end, end);
        }
        sizes.first()?;
        let is_limit = |size: &&Size| {
            let mut own = size.name.split(' ');
            size.subject == Subject::Other && own.any(|word| is_among(word, &ASIDE[..4]))
        };
        // A line of several sizes does not say which of them the limit is for.
        let limit = sizes.iter().find(is_limit).map(|limit| limit.text.clone());
        let mut used = sizes.iter_mut().filter(|size| size.subject == Subject::Memory);
        if let (Some(limit), Some(only), None) = (limit, used.next(), used.next()) {
            only.limit = limit;
        }

        // `docker compose logs` begins each line with its container.
        let prefix = text.split_once(" | ").map(|(name, _)| name.trim());
        let is_container = |name: &&str| {
            name.starts_with(char::is_alphabetic)
                && name.rsplit_once(['-', '_']).is_some_and(|own| own.1.parse::<u8>().is_ok())
                && !name.contains(' ')
        };
        if let Some(container) = prefix.filter(is_container) {
            let within = |size: &mut Size| {
                size.owner = format!("{container} {}", size.owner).trim().to_owned()
            };
            sizes.iter_mut().for_each(within);
        }
        let is_epoch =
            |number: &str| number.parse().is_ok_and(|own: f64| (1e9..4e9).contains(&own));
        let clock = match tokens.all[..] {
            [Number(number), ..] | [Mark('['), Number(number), ..] if is_epoch(number) => {
                Some(number.to_owned())
            }
            _ => tokens.value_of(&CLOCKS).and_then(|(at, number)| match tokens.all.get(at + 1) {
                // `T4` is a GPU's name.
                _ if tokens.touches[at] && matches!(tokens.all[at - 1], Word(_)) => None,
                Some(Word(unit)) if time_unit_ns(unit).is_some() => {
                    Some(format!("{number} {unit}"))
                }
                Some(Mark(':' | '-' | '/')) => None,
                _ => Some(number.to_owned()),
            }),
        };
        Some(Line {
            sizes,
            step: tokens.value_of(&STEPS).map_or("", |own| own.1).to_owned(),
            clock: clock.unwrap_or_default(),
        })
    }
}
