//! Folded stacks, which flame graph tools read: `outer;inner AMOUNT` on each line.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::Profile;
use crate::render::text;

/// With several profiles, each stack begins with its trace's name.
pub fn write(profiles: &[Profile], out: &mut dyn Write) -> io::Result<()> {
    let mut lines: BTreeMap<String, u64> = BTreeMap::new();
    for profile in profiles {
        let root = (profiles.len() > 1).then(|| profile.trace.clone());
        for (frames, weight) in profile.entries() {
            let names =
                root.clone().into_iter().chain(frames.iter().rev().map(ToString::to_string));
            let names: Vec<String> =
                names.map(|name| text::terminal(&name).replace(';', ":")).collect();
            let amount = lines.entry(names.join(";")).or_default();
            *amount = amount.saturating_add(if profile.counts_calls {
                weight.blocks()
            } else {
                weight.bytes()
            });
        }
    }
    lines.iter().try_for_each(|(stack, amount)| writeln!(out, "{stack} {amount}"))
}
