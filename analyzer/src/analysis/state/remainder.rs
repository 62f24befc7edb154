//! What is left of the blocks that a checkpoint gave only as totals by call site.
//!
//! A later free of such a block names no site, but its size names a class. Where one site has all of
//! that class, the free is surely its own. Otherwise the sites share it in proportion.

use poolscope_schema::note::SiteTotal;

use super::sum;

/// Blocks summed by [`SiteTotal::size_class`].
#[derive(Debug, Clone)]
pub(super) struct ByClass([SiteTotal; SiteTotal::SIZE_CLASSES]);

impl Default for ByClass {
    fn default() -> ByClass {
        ByClass([SiteTotal::default(); _])
    }
}

impl ByClass {
    pub fn add(&mut self, more: SiteTotal) {
        self.0[more.size_class()].add(more);
    }

    #[cfg(test)]
    pub fn total(&self) -> SiteTotal {
        let mut total = SiteTotal::default();
        self.0.iter().for_each(|&class| total.add(class));
        total
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Remainder {
    /// As the checkpoint has it.
    pub kept: SiteTotal,
    pub left: SiteTotal,
    /// The most that the bytes left can be off by.
    pub doubt_bytes: u64,
}

pub(super) fn remainders(totals: &[SiteTotal], freed: &ByClass) -> Vec<Remainder> {
    let mut all = ByClass::default();
    totals.iter().for_each(|&total| all.add(total));
    let mut passed = ByClass::default();
    let remainder = |&kept: &SiteTotal| {
        let [all, freed, before] = [&all, freed, &passed].map(|sums| sums.0[kept.size_class()]);
        passed.add(kept);
        // Running sums are what is rounded, so that the shares add up.
        let share = |amount: fn(SiteTotal) -> u64| {
            let left = u128::from(amount(all).saturating_sub(amount(freed)));
            let up_to = |sum: u64| (u128::from(sum) * left / u128::from(amount(all).max(1))) as u64;
            up_to(sum([amount(before), amount(kept)])) - up_to(amount(before))
        };
        let bytes = share(|total| total.block_bytes);
        let least = kept.block_bytes.saturating_sub(freed.block_bytes);
        let most = kept.block_bytes.min(all.block_bytes.saturating_sub(freed.block_bytes));
        let blocks = share(|total| total.blocks).max((bytes > 0).into());
        Remainder {
            kept,
            left: SiteTotal { blocks, block_bytes: bytes, ..kept },
            doubt_bytes: bytes.abs_diff(least).max(bytes.abs_diff(most)),
        }
    };
    totals.iter().map(remainder).collect()
}

pub(super) fn bytes_left(remainders: &[Remainder]) -> u64 {
    sum(remainders.iter().map(|remainder| remainder.left.block_bytes))
}

#[cfg(test)]
mod tests {
    use poolscope_schema::StackId;

    use super::*;

    #[test]
    fn frees_are_charged_within_their_class_and_a_shared_one_is_in_doubt() {
        let total = |stack, blocks, each: u64| SiteTotal {
            stack: Some(StackId(stack)),
            blocks,
            block_bytes: blocks * each,
        };
        let totals = [total(1, 10, 200), total(2, 10, 4096), total(3, 30, 64), total(4, 10, 64)];
        let mut freed = ByClass::default();
        [total(0, 4, 4096), total(0, 20, 64)].into_iter().for_each(|some| freed.add(some));
        let found = remainders(&totals, &freed);
        let found: Vec<_> = found.iter().map(|one| (one.left, one.doubt_bytes)).collect();
        let expected = [
            (total(1, 10, 200), 0),
            (total(2, 6, 4096), 0),
            (total(3, 15, 64), 5 * 64),
            (total(4, 5, 64), 5 * 64),
        ];
        assert_eq!(found, expected);
    }
}
