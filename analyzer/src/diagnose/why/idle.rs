//! The kind of a process's idle memory, and the settings that would lower its peak.

use super::{ResidentFix, Why};
use crate::diagnose::idle::IdleHeap;
use crate::scan::Progress;
use crate::trace::Trace;

impl Why {
    /// Where much of the process is idle heap, says which kind it is. If `replays`, it also tries
    /// other settings, in processes that each need as much memory as the heap had.
    pub fn examine_idle_heap(&mut self, trace: &Trace, replays: bool, progress: &Progress) {
        // A failed request is about a limit on address space or a device, and not about RSS.
        let is_wanted = self.process_leads || (self.failures == 0 && self.kill.is_none());
        let Some(resident) = self.process.as_mut().filter(|_| is_wanted) else { return };
        let Some(mut idle) = IdleHeap::find(trace, resident.time_us, &resident.parts) else {
            return;
        };
        if replays {
            idle.replay(trace, progress);
        }
        let fixes = idle.fixes().filter_map(|own| {
            Some(ResidentFix {
                conf: own.conf.clone(),
                line: own.line.clone()?,
                saved_bytes: own.saved_bytes,
            })
        });
        resident.fixes = fixes.collect();
        resident.idle = Some(Box::new(idle));
    }
}
