//! Loops that go round more often as the value grows, as a recurrent network's does with the length.
//!
//! A larger value repeats one round from the middle of each loop. The tensors that one place of a
//! loop makes in all its rounds are a family. A free names its tensor by its place among the live
//! ones of its family, so the backward pass frees the added tensors in the right order too.

use std::collections::VecDeque;
use std::ops::Range;

use super::history::History;
use super::matching::Surplus;

#[derive(Debug, Clone)]
pub struct Loop {
    /// The events of the round that is repeated.
    pub round: Range<usize>,
    /// The rounds that each unit of the value adds.
    pub rate: f64,
}

/// Which of its family's live tensors is freed.
#[derive(Debug, Clone, Copy)]
pub enum Turn {
    /// So many are older.
    AfterOldest(usize),
    /// So many are younger.
    BeforeYoungest(usize),
    /// It is the family's last, so any added ones that are left go with it.
    Last,
}

#[derive(Debug, Clone, Default)]
pub struct Loops {
    /// In order.
    pub all: Vec<Loop>,
    /// For each tensor, the first of its family. One that is made outside any loop has only itself.
    pub families: Vec<usize>,
    /// For each tensor.
    pub turns: Vec<Turn>,
}

impl Loops {
    /// `surpluses` are what `history` has beyond a run whose value is less by `units`.
    pub fn of(history: &History, surpluses: &[Surplus], units: u64) -> Loops {
        let (mut all, mut families) = (Vec::new(), Vec::from_iter(0..history.tensors.len()));
        let mut free_from = 0;
        for Surplus { events, period } in surpluses {
            let repeats =
                |&place: &usize| place >= free_from + period && history.repeats(place, *period);
            let first = (0..events.start).rev().take_while(repeats).last().unwrap_or(events.start);
            let end = events.end + (events.end..).take_while(repeats).count();
            for place in first..end {
                let [own, earlier] = [place, place - period].map(|place| history.events[place]);
                if !own.is_free {
                    families[own.tensor] = families[earlier.tensor];
                }
            }
            let middle = first + (end - first) / period / 2 * period;
            let start = (middle - period).max(free_from).min(events.end - period);
            let rate = (events.len() / period) as f64 / units as f64;
            all.push(Loop { round: start..start + period, rate });
            free_from = events.end;
        }
        Loops { all, turns: turns(history, &families), families }
    }
}

fn turns(history: &History, families: &[usize]) -> Vec<Turn> {
    let mut unfreed = vec![0usize; families.len()];
    families.iter().for_each(|&family| unfreed[family] += 1);
    let mut live = vec![VecDeque::new(); families.len()];
    let mut turns = vec![Turn::Last; families.len()];
    for event in &history.events {
        let (tensor, family) = (event.tensor, families[event.tensor]);
        if !event.is_free {
            live[family].push_back(tensor);
        } else if let Ok(older) = live[family].binary_search(&tensor) {
            live[family].remove(older);
            unfreed[family] -= 1;
            turns[tensor] = match live[family].len() - older {
                _ if unfreed[family] == 0 => Turn::Last,
                younger if younger < older => Turn::BeforeYoungest(younger),
                _ => Turn::AfterOldest(older),
            };
        }
    }
    turns
}
