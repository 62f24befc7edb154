//! Joins the pages of a census with what the pools held, and gives each byte one owner.

use foldhash::HashSet;
use poolscope_schema::Columns;
use poolscope_schema::fact::{Pages, Region, RegionKind};
use poolscope_schema::note::Basis;

use super::book::{Layer, Placed, Role};
use super::parts::Part;
use super::sheet::{Presence, Sheet, Stretch};
use super::tally::{Amounts, Owner, Tally, shares};
use crate::trace::Trace;

/// For a moment that lies between two censuses: what is known of the second.
#[derive(Default)]
pub(super) struct Between<'a> {
    /// Where the first census stands.
    pub first_seq: u64,
    pub later: Option<&'a Pages>,
    /// The allocations whose blocks the second census saw too.
    pub survivors: HashSet<u64>,
}

pub(super) fn join(trace: &Trace, layers: &[Layer], pages: &Pages, between: &Between) -> Tally {
    let heap = layers.iter().map(|layer| layer.rules).find(|rules| rules.is_heap());
    let lacks_older_blocks =
        |pool| trace.meta().pool(pool).is_some_and(|own| own.basis == Basis::SinceStart);
    let mut join = Join {
        sheet: Sheet::new(pages, between.later),
        tally: Tally::default(),
        is_outside: trace.meta().is_from_outside(),
        has_stacks: trace.has(Columns::STACK),
        has_arenas: heap.is_none_or(|heap| heap.is_glibc),
        spare_heap: match heap.filter(|heap| heap.role == Role::Heap) {
            Some(heap) if lacks_older_blocks(heap.pool) => Owner::OlderHeap,
            Some(_) => Owner::Idle,
            None => Owner::UnrecordedHeap,
        },
    };
    for layer in layers.iter().filter(|layer| layer.rules.role != Role::HeapMappings) {
        join.place(layer, between);
    }
    join.share_out_the_rest(layers);
    let is_inside_heap = |layer: &&Layer| {
        let outer = trace.meta().description(layer.rules.pool).draws_from;
        heap.is_some_and(|heap| heap.role == Role::Heap && Some(heap.pool) == outer)
    };
    let nested = layers.iter().filter(is_inside_heap).flat_map(|layer| &layer.placed);
    let small = nested.filter(|block| heap.is_some_and(|heap| heap.is_small(block.bytes)));
    let nested_bytes = small.map(|block| block.bytes).sum();
    for layer in layers.iter().filter(|layer| layer.rules.role != Role::Own) {
        join.find_room(layer, if layer.rules.is_heap() { nested_bytes } else { 0 });
    }
    if trace.meta().is_attached() {
        // What was mapped before `attach` came is known only by its kind, as it is from outside.
        let unknown = join.tally.of(Owner::Unknown);
        let (resident, later) =
            (std::mem::take(&mut unknown.resident), std::mem::take(&mut unknown.later));
        let older =
            join.tally.of(Owner::Region { kind: RegionKind::Anonymous, name: String::new() });
        (older.resident, older.later) = (older.resident + resident, older.later + later);
    }
    join.tally
}

struct Join<'a> {
    sheet: Sheet<'a>,
    tally: Tally,
    /// No recorder was inside the process, so its memory is known only by mapping.
    is_outside: bool,
    has_stacks: bool,
    has_arenas: bool,
    /// Who has the heap's pages that no block does.
    spare_heap: Owner,
}

fn count(amounts: &mut Amounts, stretch: &Stretch) {
    let bytes = stretch.range.end - stretch.range.start;
    match stretch.presence {
        Presence::Resident => amounts.resident += bytes,
        Presence::Later => amounts.later += bytes,
        Presence::Swapped | Presence::Absent => {}
    }
}

impl Join<'_> {
    /// Takes a pool's blocks out of the sheet.
    fn place(&mut self, layer: &Layer, between: &Between) {
        let (rules, tally) = (layer.rules, &mut self.tally);
        // A block that has a mapping to itself has a second word of header.
        let range = |block: &Placed| {
            block.address.saturating_sub(2 * rules.header_bytes())..block.range().end
        };
        let mut last_counted = None;
        self.sheet.take(
            layer.placed.iter().map(|block| (range(block), block)),
            |block, stretch| {
                let part = match stretch.region.map(|region| region.kind) {
                    _ if rules.role != Role::Mappings => Part::Live,
                    Some(RegionKind::File | RegionKind::Module | RegionKind::UnwindTables) => {
                        Part::Files
                    }
                    _ => Part::Mapped,
                };
                let amounts =
                    tally.of(Owner::Blocks { pool: rules.pool, stack: block.stack, part });
                if last_counted.replace(block.address) != Some(block.address) {
                    amounts.sum.add(rules.weigh(block.bytes), 1.0);
                }
                count(amounts, stretch);
                if stretch.presence == Presence::Absent
                    && !matches!(rules.role, Role::Own | Role::FormerHeap)
                {
                    let bytes = stretch.range.end - stretch.range.start;
                    amounts.untouched += if part == Part::Files { 0 } else { bytes };
                    match () {
                        _ if between.survivors.contains(&block.seq) => {}
                        _ if block.seq >= between.first_seq => amounts.fresh += bytes,
                        _ => amounts.older += bytes,
                    }
                }
            },
        );
    }

    /// Gives owners to the pages that no block has.
    fn share_out_the_rest(&mut self, layers: &[Layer]) {
        let of_role = |role| layers.iter().filter(move |layer| layer.rules.role == role);
        let mut heap = self.sheet.part_where(|stretch| {
            let kind = stretch.region.map(|region| region.kind);
            !self.is_outside
                && (kind == Some(RegionKind::Break)
                    || self.has_arenas && kind == Some(RegionKind::Arena))
        });
        for layer in of_role(Role::HeapMappings) {
            self.sheet.take(layer.placed.iter().map(|block| (block.range(), ())), |(), stretch| {
                heap.push(stretch.clone());
            });
        }
        let mut heap = Sheet::of(heap);
        for layer in of_role(Role::Tensors).filter(|_| self.spare_heap == Owner::UnrecordedHeap) {
            heap.take(layer.trodden.iter().map(|range| (range.clone(), ())), |(), stretch| {
                count(self.tally.of(Owner::FreedTensors), stretch);
            });
        }
        let spare = self.tally.of(self.spare_heap.clone());
        heap.left().iter().for_each(|stretch| count(spare, stretch));
        for stretch in
            self.sheet.left().iter().filter(|stretch| stretch.presence != Presence::Absent)
        {
            let owner = stretch.region.map_or(Owner::Unknown, |region| self.owner_of(region));
            count(self.tally.of(owner), stretch);
        }
    }

    fn owner_of(&self, region: &Region) -> Owner {
        let (kind, name) = (region.kind, region.name.clone());
        match kind {
            RegionKind::Anonymous | RegionKind::Arena if !self.is_outside => Owner::Unknown,
            RegionKind::Arena => Owner::Region { kind: RegionKind::Anonymous, name },
            RegionKind::MainStack | RegionKind::ThreadStack => {
                Owner::Region { kind, name: String::new() }
            }
            // A program reads these only to throw an exception, and the recorder for every stack.
            RegionKind::UnwindTables if self.has_stacks => {
                Owner::Region { kind: RegionKind::Recorder, name: String::new() }
            }
            RegionKind::UnwindTables => Owner::Region { kind: RegionKind::Module, name },
            _ => Owner::Region { kind, name },
        }
    }

    /// Counts the blocks whose addresses are not kept, as far as the pages that are left can hold
    /// them. `nested_bytes` of them hold blocks of another pool, and have been counted there.
    fn find_room(&mut self, layer: &Layer, nested_bytes: u64) {
        let (rules, spare_heap) = (layer.rules, self.spare_heap.clone());
        let (mut found, loose_bytes) =
            (Amounts::default(), layer.loose_bytes.saturating_sub(nested_bytes));
        // Large blocks have mappings of their own, which nothing else explains.
        let mut sources = vec![(Owner::Unknown, layer.unknown_bytes)];
        if !matches!(rules.role, Role::Mappings | Role::HeapMappings) {
            sources.extend([(spare_heap.clone(), u64::MAX), (Owner::Unknown, u64::MAX)]);
        }
        let mut wanted_bytes = loose_bytes;
        for is_later in [false, true] {
            for (owner, most_bytes) in &sources {
                let source = self.tally.of(owner.clone());
                let (from, to) = if is_later {
                    (&mut source.later, &mut found.later)
                } else {
                    (&mut source.resident, &mut found.resident)
                };
                let bytes = wanted_bytes.min(*most_bytes).min(*from);
                (*from, *to, wanted_bytes) = (*from - bytes, *to + bytes, wanted_bytes - bytes);
            }
        }
        found.fresh = if rules.role == Role::Heap {
            wanted_bytes.saturating_sub(layer.unknown_bytes)
        } else {
            0
        };

        let part = if rules.role == Role::Mappings { Part::Mapped } else { Part::Live };
        let owner = |stack| match rules.role {
            Role::HeapMappings => spare_heap.clone(),
            _ => Owner::Blocks { pool: rules.pool, stack, part },
        };
        let mut weights: Vec<f64> = layer.sums.iter().map(|(_, sum)| sum.bytes.max(0.0)).collect();
        // A light heap sees the frees of its samples, but not those of the blocks that it began with.
        // So if the pages cannot hold its total, it is those older blocks that are gone.
        let held_bytes = match rules.is_light() && !weights.is_empty() {
            true => found.resident.saturating_add(found.later).saturating_add(found.fresh),
            false => loose_bytes,
        };
        weights.push((held_bytes as f64 - weights.iter().sum::<f64>()).max(0.0));
        let [resident, later, fresh] =
            [found.resident, found.later, found.fresh].map(|bytes| shares(bytes, &weights));
        for index in 0..weights.len() {
            let site = layer.sums.get(index);
            let amounts = self.tally.of(owner(site.map(|site| site.0)));
            amounts.resident += resident[index];
            amounts.later += later[index];
            amounts.fresh = amounts.fresh.saturating_add(fresh[index]);
            site.into_iter().for_each(|site| amounts.sum.add(site.1, 1.0));
        }
    }
}
