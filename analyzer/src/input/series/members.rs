//! The members of a log: the GPUs, containers or processes that it follows, each as its own series.

use std::cmp::Reverse;

use foldhash::HashMap;
use poolscope_schema::Fact;
use poolscope_schema::fact::Member as Declared;
use poolscope_schema::note::Point;

use super::{Values, same_text, write_points};
use crate::input::Options;
use crate::input::fault::{Fault, Result, quoted};
use crate::input::sink::{Sink, clipped};
use crate::{limits, units};

pub struct Member {
    pub name: String,
    /// In order, and at least one.
    pub points: Vec<Point>,
    pub limit_bytes: Option<u64>,
    pub is_free: bool,
}

pub fn too_many() -> Fault {
    Fault::Content {
        cause: format!(
            "it holds more than {} series, which is the limit",
            units::count(limits::SERIES as u64)
        ),
        help: "keep some of them with --rows COLUMN=VALUE".to_owned(),
    }
}

/// Writes the members that `--series` names, or else all, the one that rises most first.
pub fn write(mut members: Vec<Member>, options: &Options, sink: &mut Sink) -> Result<()> {
    if members.len() > limits::SERIES {
        return Err(too_many());
    }
    // Readers would join two series of one name.
    let mut uses = HashMap::<String, u32>::default();
    for member in &mut members {
        member.name = clipped(&member.name);
        let uses = uses.entry(member.name.clone()).and_modify(|uses| *uses += 1).or_insert(1);
        if *uses > 1 {
            member.name += &format!(" #{uses}");
        }
    }
    members.sort_by_cached_key(|member| Reverse(urgency(member)));
    if let Some(wanted) = &options.series {
        members = chosen(members, wanted)?;
    }
    let are_several = members.len() > 1;
    for Member { name, points, limit_bytes, is_free } in members {
        if are_several || limit_bytes.is_some() || is_free {
            sink.fact(Fact::Member(Declared { series: name.clone(), limit_bytes, is_free }))?;
        }
        write_points(&name, points, sink)?;
    }
    Ok(())
}

/// The member of this name, or else those that have it as a word or a part of their name.
fn chosen(mut members: Vec<Member>, wanted: &str) -> Result<Vec<Member>> {
    let tests: [&dyn Fn(&str) -> bool; 3] = [
        &|name| same_text(name, wanted),
        &|name| name.split([' ', '(', ')']).any(|word| same_text(word, wanted)),
        &|name| name.to_lowercase().contains(&wanted.to_lowercase()),
    ];
    let Some(test) = tests.iter().find(|test| members.iter().any(|member| test(&member.name)))
    else {
        let mut names = Values::default();
        members.iter().for_each(|member| names.add(&member.name));
        return Err(Fault::Content {
            cause: format!("it has no series {}", quoted(wanted)),
            help: format!("it has {}", names.listed()),
        });
    };
    members.retain(|member| test(&member.name));
    Ok(members)
}

/// A rough order, for the commands that only list or draw. It is how far the last quarter lies above
/// the third, which leaves warm-up out, then how full the member got, and then how large.
fn urgency(member: &Member) -> (u64, u64, u64) {
    let (points, quarter) = (&member.points, member.points.len() / 4);
    let median = |from: usize| {
        let mut sizes: Vec<u64> =
            points[from..from + quarter].iter().map(|point| point.bytes).collect();
        *sizes.select_nth_unstable(quarter / 2).1
    };
    let peak = points.iter().map(|point| point.bytes).max().unwrap_or(0);
    let rise = match quarter {
        0 | 1 => 0,
        _ => median(points.len() - quarter).saturating_sub(median(points.len() - 2 * quarter)),
    };
    let fullness = member.limit_bytes.map_or(0.0, |limit| peak as f64 / limit as f64 * 100.0);
    (if rise > peak / 400 { rise } else { 0 }, fullness as u64, peak)
}
