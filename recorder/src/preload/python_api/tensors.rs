//! Takes the agent's lists of a model's modules and tensors. Both are lines of fields, with tabs
//! between them.

use poolscope_schema::Fact;
use poolscope_schema::fact::{Role, Space, Tensor, TensorList};

use super::calls::recording;
use crate::preload::torch::modules;

/// One fact holds about this much of the text, so that it fits in the smallest spool.
const PART_BYTES: usize = 4000;

/// # Safety
/// `start` must point at `length` bytes, which stay as they are while the result is in use.
unsafe fn lines<'a>(start: *const u8, length: usize) -> std::str::Lines<'a> {
    // SAFETY: the caller's promise.
    str::from_utf8(unsafe { std::slice::from_raw_parts(start, length) }).unwrap_or("").lines()
}

/// Each line has a module's address and its path.
///
/// # Safety
/// `start` must point at `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn poolscope_v1_modules(start: *const u8, length: usize) {
    // SAFETY: the caller's promise.
    let fields = unsafe { lines(start, length) }.filter_map(|line| line.split_once('\t'));
    let paths = fields.filter_map(|(address, path)| Some((address.parse().ok()?, path)));
    recording(|session, _| modules::name(session, paths));
}

/// Each line has a tensor's device (-1 for the host), address, bytes, form and name, and then the
/// path of its module if it has one.
///
/// # Safety
/// `start` must point at `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn poolscope_v1_tensors(role: u32, start: *const u8, length: usize) {
    let Some(&role) = Role::ALL.get(role as usize) else { return };
    // SAFETY: the caller's promise.
    let mut lines = unsafe { lines(start, length) }.peekable();
    recording(|session, _| {
        let mut continues = false;
        while lines.peek().is_some() {
            let (mut tensors, mut bytes) = (Vec::new(), 0);
            while let Some(line) = lines.next_if(|_| bytes < PART_BYTES) {
                tensors.extend(tensor(line));
                bytes += line.len();
            }
            session.fact(None, Fact::Tensors(TensorList { role, continues, tensors }));
            continues = true;
        }
    });
}

fn tensor(line: &str) -> Option<Tensor> {
    let mut fields = line.split('\t');
    let index: Option<u32> = fields.next()?.parse().ok();
    Some(Tensor {
        space: if index.is_some() { Space::Device { index } } else { Space::Host },
        address: fields.next()?.parse().ok()?,
        bytes: fields.next()?.parse().ok()?,
        form: fields.next()?.to_owned(),
        name: fields.next()?.to_owned(),
        module: fields.next().map(str::to_owned),
    })
}
