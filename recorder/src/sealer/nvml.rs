//! Each GPU's used and total memory, through NVIDIA's management library where it is installed.
//! Only an outside sealer loads it: it never enters a recorded process.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use poolscope_schema::fact::Gpu;
use poolscope_schema::note::DeviceSample;

use crate::sys;

type Handle = *mut c_void;

/// The latest figures. A thread of their own fetches them, because the driver can take seconds to
/// answer, and writers would wait for the sealer meanwhile.
pub type Latest = Arc<Mutex<Figures>>;

#[derive(Default)]
pub struct Figures {
    pub samples: Vec<DeviceSample>,
    /// Which GPU has each of the samples' numbers.
    pub gpus: Vec<Gpu>,
}

pub fn follow(interval: Duration) -> Latest {
    let latest = Latest::default();
    let shared = latest.clone();
    let _ = sys::spawn::thread(move || {
        let Some(devices) = Devices::load() else { return };
        shared.lock().unwrap_or_else(PoisonError::into_inner).gpus.clone_from(&devices.gpus);
        loop {
            let samples = devices.sample();
            shared.lock().unwrap_or_else(PoisonError::into_inner).samples = samples;
            std::thread::sleep(interval);
        }
    });
    latest
}

struct Devices {
    handles: Vec<(u32, Handle)>,
    gpus: Vec<Gpu>,
    /// Fills in total, free and used bytes.
    memory_info: unsafe extern "C" fn(Handle, *mut [u64; 3]) -> c_int,
}

impl Devices {
    fn load() -> Option<Devices> {
        // SAFETY: each function gets the type that NVML's header gives it, and writable results.
        // The library is never closed.
        unsafe {
            let library = libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW).as_mut()?;
            let mut find =
                |name: &CStr| std::ptr::NonNull::new(libc::dlsym(library, name.as_ptr()));
            let initialize: unsafe extern "C" fn() -> c_int =
                std::mem::transmute(find(c"nvmlInit_v2")?);
            let get_handle: unsafe extern "C" fn(c_uint, *mut Handle) -> c_int =
                std::mem::transmute(find(c"nvmlDeviceGetHandleByIndex_v2")?);
            let memory_info: unsafe extern "C" fn(Handle, *mut [u64; 3]) -> c_int =
                std::mem::transmute(find(c"nvmlDeviceGetMemoryInfo")?);
            let get_uuid: Option<unsafe extern "C" fn(Handle, *mut u8, c_uint) -> c_int> =
                std::mem::transmute(find(c"nvmlDeviceGetUUID"));
            if initialize() != 0 {
                return None;
            }
            // A container may be denied some of the devices, so a failure is not the last.
            let handle = |index| {
                let mut handle = std::ptr::null_mut();
                (get_handle(index, &mut handle) == 0).then_some((index, handle))
            };
            let handles: Vec<(u32, Handle)> = (0..64).filter_map(handle).collect();
            let identify = |&(index, handle): &(u32, Handle)| {
                let mut uuid = [0; 96];
                (get_uuid?(handle, uuid.as_mut_ptr(), uuid.len() as c_uint) == 0).then_some(())?;
                let id = Gpu::id_of(CStr::from_bytes_until_nul(&uuid).ok()?.to_str().ok()?)?;
                Some(Gpu { is_sampled: true, index, id })
            };
            let gpus = handles.iter().filter_map(identify).collect();
            Some(Devices { handles, gpus, memory_info })
        }
    }

    fn sample(&self) -> Vec<DeviceSample> {
        let sample = |&(index, handle): &(u32, Handle)| {
            let mut memory = [0; 3];
            // SAFETY: the handle came from the same library, and `memory` is writable.
            let failed = unsafe { (self.memory_info)(handle, &mut memory) } != 0;
            (!failed).then_some(DeviceSample {
                index,
                used_bytes: memory[2],
                total_bytes: memory[0],
            })
        };
        self.handles.iter().filter_map(sample).collect()
    }
}
