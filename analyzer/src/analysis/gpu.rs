//! Which of the sampled GPUs a pool is on.

use poolscope_schema::note::{DeviceSample, Pool, Sample};

use crate::trace::Trace;

/// Samples number all the machine's GPUs, and a program only those that it is shown. `None` for a
/// pool on the host, and where the trace cannot tell.
pub fn sampled_index(trace: &Trace, pool: &Pool) -> Option<u32> {
    let number: u32 = pool.name.strip_prefix("gpu:")?.parse().ok()?;
    let meta = trace.meta();
    let mut devices = meta.samples.iter().map(|(_, sample)| &sample.devices[..]);
    let shown = meta.process.environment.iter().find(|(key, _)| key == "CUDA_VISIBLE_DEVICES");
    match (devices.rfind(|devices| !devices.is_empty())?, shown) {
        ([only], _) if number == 0 => Some(only.index),
        (_, Some((_, shown))) => shown.split(',').nth(number as usize)?.trim().parse().ok(),
        (_, None) => Some(number),
    }
}

/// The device of a [`sampled_index`].
pub fn in_sample(sample: &Sample, index: u32) -> Option<&DeviceSample> {
    sample.devices.iter().find(|device| device.index == index)
}
