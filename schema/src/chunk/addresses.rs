//! The address column. Allocators keep blocks of one size together, so each address is stored as
//! its distance from the last address of the same size class.

use std::hint::select_unpredictable;

use super::{Batch, varint};
use crate::Error;

const CLASSES: usize = 128;

fn classes(batch: &Batch) -> Vec<u8> {
    let class = |block_bytes: u64| {
        let large = 54 + u64::from((block_bytes | 1).ilog2());
        select_unpredictable(block_bytes < 1024, block_bytes / 16, large)
    };
    batch.shapes.iter().map(|shape| class(shape.block_bytes) as u8).collect()
}

pub(super) fn encode(batch: &Batch, out: &mut Vec<u8>) {
    let bits = batch.addresses.iter().fold(0, |bits, address| bits | address);
    if bits == 0 {
        return;
    }
    let shift = bits.trailing_zeros();
    out.push(shift as u8);
    let classes = classes(batch);
    let mut last = [0u64; CLASSES];
    let distances = batch.codes.iter().zip(&batch.addresses).map(|(&code, &address)| {
        let (class, units) = (usize::from(classes[usize::from(code)]) % CLASSES, address >> shift);
        [varint::zigzag(units.wrapping_sub(std::mem::replace(&mut last[class], units)))]
    });
    varint::put(out, distances);
}

pub(super) fn decode(mut bytes: &[u8], batch: &mut Batch) -> Result<(), Error> {
    let shift = bytes.split_off_first().copied().filter(|&shift| shift < 64);
    let shift = shift.ok_or(Error::Malformed { what: "the address column" })?;
    let classes = classes(batch);
    let mut last = [0u64; CLASSES];
    batch.addresses.resize(batch.codes.len(), 0);
    for (&code, address) in batch.codes.iter().zip(&mut batch.addresses) {
        let last = &mut last[usize::from(classes[usize::from(code)]) % CLASSES];
        *last = last.wrapping_add(varint::unzigzag(varint::take(&mut bytes)?));
        *address = *last << shift;
    }
    Ok(())
}
