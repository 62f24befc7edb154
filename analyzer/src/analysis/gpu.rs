//! Which of the sampled GPUs a pool is on.

use poolscope_schema::Fact;
use poolscope_schema::fact::{Gpu, Space};
use poolscope_schema::note::{DeviceSample, Pool, Sample};

use crate::trace::Trace;

/// Samples number all the machine's GPUs by their place on the bus. A program numbers only those
/// that it is shown, the fastest first. `None` for a pool on the host, and where the trace cannot tell.
pub fn sampled_index(trace: &Trace, pool: &Pool) -> Option<u32> {
    let meta = trace.meta();
    let Space::Device { index: Some(number) } = meta.description(pool.id).space else {
        return None;
    };
    let gpus = meta.facts.iter().filter_map(|(_, fact)| match fact {
        Fact::Gpu(gpu) => Some(*gpu),
        _ => None,
    });
    let (sampled, own): (Vec<Gpu>, Vec<Gpu>) = gpus.partition(|gpu| gpu.is_sampled);
    let variable = |name: &str| {
        meta.process.environment.iter().find(|(key, _)| key == name).map(|(_, value)| &value[..])
    };
    let shown = variable("CUDA_VISIBLE_DEVICES").map(|list| list.split(',').nth(number as usize));
    let named = shown.flatten().map(str::trim).filter(|name| name.starts_with("GPU-"));
    let id = own.iter().rfind(|gpu| gpu.index == number).map(|gpu| gpu.id);
    if let Some(id) = id.or(named.and_then(Gpu::id_of)).filter(|_| !sampled.is_empty()) {
        return sampled.iter().find(|gpu| gpu.id == id).map(|gpu| gpu.index);
    }

    let mut devices = meta.samples.iter().map(|(_, sample)| &sample.devices[..]);
    let devices = devices.rfind(|devices| !devices.is_empty())?;
    let are_alike = devices.windows(2).all(|pair| pair[0].total_bytes == pair[1].total_bytes);
    match (devices, shown) {
        ([only], _) if number == 0 => Some(only.index),
        _ if !are_alike && variable("CUDA_DEVICE_ORDER") != Some("PCI_BUS_ID") => None,
        (_, Some(name)) => name?.trim().parse().ok(),
        (_, None) => Some(number),
    }
}

/// The device of a [`sampled_index`].
pub fn in_sample(sample: &Sample, index: u32) -> Option<&DeviceSample> {
    sample.devices.iter().find(|device| device.index == index)
}
