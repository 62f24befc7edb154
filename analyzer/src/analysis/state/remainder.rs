//! What is left of the blocks that a checkpoint gave only as totals by call site.
//!
//! A later free of such a block names no site, but its size names a class. Where one site has all of
//! that class, the free is surely its own. Otherwise the sites share it in proportion, and so do the
//! blocks that the trace never held, whose sizes may be any.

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

    pub fn total(&self) -> SiteTotal {
        let mut total = SiteTotal::default();
        self.0.iter().for_each(|&class| total.add(class));
        total
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Remainder {
    pub left: SiteTotal,
    /// What is surely left.
    pub least: SiteTotal,
    /// The most that the bytes left can be off by.
    pub doubt_bytes: u64,
}

/// `unlisted_bytes` is what the pool holds now, beyond its listed blocks.
pub(super) fn remainders(
    totals: &[SiteTotal],
    freed: &ByClass,
    unlisted_bytes: u64,
) -> Vec<Remainder> {
    let (mut all, mut passed) = (ByClass::default(), ByClass::default());
    totals.iter().for_each(|&total| all.add(total));
    // What the checkpoint neither listed nor summed, such as a child's inheritance.
    let foreign_bytes =
        sum([unlisted_bytes, freed.total().block_bytes]).saturating_sub(all.total().block_bytes);
    let scaled = |amount: u64, part: u64, whole: u64| {
        (u128::from(amount) * u128::from(part) / u128::from(whole.max(1))) as u64
    };
    let remainder = |&kept: &SiteTotal| {
        let [all, freed, before] = [&all, freed, &passed].map(|sums| sums.0[kept.size_class()]);
        passed.add(kept);
        let whole = sum([all.block_bytes, foreign_bytes.min(freed.block_bytes)]);
        let rest = whole.saturating_sub(freed.block_bytes);
        // Running sums are what is rounded, so that the shares add up.
        let [from, to] = [before.block_bytes, sum([before.block_bytes, kept.block_bytes])];
        let bytes = scaled(to, rest, whole) - scaled(from, rest, whole);
        let least = kept.block_bytes.saturating_sub(freed.block_bytes);
        let most = kept.block_bytes.min(rest);
        let part = |block_bytes: u64| {
            let blocks = match kept.block_bytes == whole {
                true => kept.blocks.saturating_sub(freed.blocks),
                false => scaled(kept.blocks, block_bytes, kept.block_bytes),
            };
            SiteTotal { blocks: blocks.max((block_bytes > 0).into()), block_bytes, ..kept }
        };
        let doubt_bytes = bytes.abs_diff(least).max(bytes.abs_diff(most));
        Remainder { left: part(bytes), least: part(least), doubt_bytes }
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
        let found = remainders(&totals, &freed, 2000 + 6 * 4096 + 20 * 64);
        let found: Vec<_> = found.iter().map(|one| (one.left, one.doubt_bytes)).collect();
        let expected = [
            (total(1, 10, 200), 0),
            (total(2, 6, 4096), 0),
            (total(3, 15, 64), 5 * 64),
            (total(4, 5, 64), 5 * 64),
        ];
        assert_eq!(found, expected);

        // The frees may all have been of inherited blocks.
        let mut freed = ByClass::default();
        freed.add(total(0, 10, 200));
        let found = remainders(&totals[..1], &freed, 2000);
        assert_eq!((found[0].left, found[0].doubt_bytes), (total(1, 5, 200), 1000));
        assert_eq!(found[0].least, total(1, 0, 200));
    }
}
