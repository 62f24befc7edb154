//! The settings of PyTorch's caching allocator, spelled as in `PYTORCH_CUDA_ALLOC_CONF`, and its
//! rules for sizes. The importer of snapshots and the replay both follow these.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::units::MIB;

pub const MIN_BLOCK_BYTES: u64 = 512;
/// Rounded requests up to this size go to the small pool.
pub const SMALL_REQUEST_BYTES: u64 = MIB;
/// The size of a small segment, and the unit of all others.
pub const GRANULE_BYTES: u64 = 2 * MIB;
/// Requests from this size on get a segment of their own size.
const OWN_SEGMENT_BYTES: u64 = 10 * MIB;
/// The size of a shared large segment, and of a large page of an expandable one.
pub const DEFAULT_LARGE_SEGMENT_BYTES: u64 = 20 * MIB;
/// What Ascend's allocator adds to each request.
pub const ASCEND_PADDING_BYTES: u64 = 32;
const ROUNDUP_SLOTS: usize = 16;
const MAX_SETTING_MIB: u64 = 1 << 30;

const MODELLED: [&str; 7] = [
    "expandable_segments",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "roundup_power2_divisions",
    "garbage_collection_threshold",
    "per_process_memory_fraction",
    "large_segment_size_mb",
];
/// Keys that PyTorch takes and that have no bearing on where device memory goes.
const IRRELEVANT: [&str; 6] = [
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "graph_capture_record_stream_reuse",
    "throw_on_cudamalloc_oom",
    "expandable_segments_reserve",
    "expandable_segments_reserve_by_class",
];

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub expandable_segments: bool,
    pub max_split_bytes: Option<u64>,
    /// `None` is the size of a large segment.
    pub max_non_split_rounding_bytes: Option<u64>,
    /// By power of two, from 1 MiB up; 0 is off.
    pub roundup_divisions: [u64; ROUNDUP_SLOTS],
    pub garbage_collection_threshold: Option<f64>,
    /// Below 1.
    pub memory_fraction: Option<f64>,
    pub large_segment_bytes: u64,
    /// Added to every request. No setting, but a trait of the build: Ascend's adds 32.
    pub padding_bytes: u64,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            expandable_segments: false,
            max_split_bytes: None,
            max_non_split_rounding_bytes: None,
            roundup_divisions: [0; ROUNDUP_SLOTS],
            garbage_collection_threshold: None,
            memory_fraction: None,
            large_segment_bytes: DEFAULT_LARGE_SEGMENT_BYTES,
            padding_bytes: 0,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error("{item:?} is not of the form key:value")]
    Malformed { item: String },
    #[error("{key:?} is not a setting that can be replayed")]
    UnknownKey { key: String },
    #[error("{key} must be {wanted}, not {value:?}")]
    BadValue { key: String, value: String, wanted: String },
    #[error("backend:{backend} is not the caching allocator")]
    OtherBackend { backend: String },
}

impl From<SettingsError> for Error {
    fn from(cause: SettingsError) -> Error {
        let help = match cause {
            SettingsError::UnknownKey { .. } => format!("the settings are {}", MODELLED.join(", ")),
            SettingsError::OtherBackend { .. } => "only backend:native can be replayed".to_owned(),
            _ => "write settings as PyTorch does, such as \
                  `expandable_segments:True,max_split_size_mb:128`, or `default` for none"
                .to_owned(),
        };
        Error::usage(format!("bad allocator settings: {cause}"), help)
    }
}

impl Settings {
    /// The size that a request is rounded to.
    #[inline]
    pub fn round(&self, request_bytes: u64) -> u64 {
        let bytes =
            request_bytes.saturating_add(self.padding_bytes).clamp(MIN_BLOCK_BYTES, 1 << 62);
        let power = bytes.ilog2();
        let slot = (power.saturating_sub(20) as usize).min(ROUNDUP_SLOTS - 1);
        let unit = match self.roundup_divisions[slot] {
            divisions @ 2.. if bytes > MIN_BLOCK_BYTES.saturating_mul(divisions) => {
                1 << (power - divisions.ilog2())
            }
            _ => MIN_BLOCK_BYTES,
        };
        (bytes + unit - 1) & !(unit - 1)
    }

    /// False if a rounded request's block is always just that size.
    #[inline]
    pub fn may_keep_tail(&self, rounded_bytes: u64) -> bool {
        rounded_bytes > SMALL_REQUEST_BYTES && !self.expandable_segments
    }

    /// How much of a free block of `room_bytes` a rounded request gets. A tail that is too short to
    /// be useful stays with the block, and so does any tail of an oversize block.
    #[inline]
    pub fn share(&self, rounded_bytes: u64, room_bytes: u64) -> u64 {
        let rest = room_bytes.saturating_sub(rounded_bytes);
        let splits = if self.may_keep_tail(rounded_bytes) {
            rest > SMALL_REQUEST_BYTES && self.max_split_bytes.is_none_or(|max| rounded_bytes < max)
        } else {
            rest >= MIN_BLOCK_BYTES
        };
        if splits { rounded_bytes } else { rounded_bytes + rest }
    }

    /// The size of the ordinary segment that a rounded request gets.
    pub fn segment_bytes(&self, rounded_bytes: u64) -> u64 {
        if rounded_bytes <= SMALL_REQUEST_BYTES {
            GRANULE_BYTES
        } else if rounded_bytes < OWN_SEGMENT_BYTES {
            self.large_segment_bytes
        } else {
            rounded_bytes.checked_next_multiple_of(GRANULE_BYTES).unwrap_or(u64::MAX)
        }
    }

    /// The unit in which an expandable segment is mapped.
    pub fn page_bytes(&self, small: bool) -> u64 {
        if small { GRANULE_BYTES } else { self.large_segment_bytes }
    }

    /// The most that a rounded request can take from the driver.
    pub fn growth_bytes(&self, rounded_bytes: u64) -> u64 {
        if !self.expandable_segments {
            return self.segment_bytes(rounded_bytes);
        }
        let page = self.page_bytes(rounded_bytes <= SMALL_REQUEST_BYTES);
        rounded_bytes.checked_next_multiple_of(page).unwrap_or(u64::MAX)
    }

    /// The settings that a trace states: a configuration string, and the values that a snapshot
    /// lists beside it, which win. What cannot be understood is left at its default.
    pub fn recorded(stated: &[(String, String)]) -> Result<Settings, SettingsError> {
        let mut settings = Settings::default();
        for (_, text) in stated.iter().filter(|(key, _)| key.ends_with("ALLOC_CONF")) {
            for item in items(text) {
                if let Err(other @ SettingsError::OtherBackend { .. }) = settings.set(&item) {
                    return Err(other);
                }
            }
        }
        for (key, value) in stated {
            match key.as_str() {
                "expandable_segments" => {
                    settings.expandable_segments = value.eq_ignore_ascii_case("true");
                }
                "max_split_size" => {
                    let plausible = |bytes: &u64| (MIB..=MAX_SETTING_MIB * MIB).contains(bytes);
                    settings.max_split_bytes = value.parse().ok().filter(plausible);
                }
                "garbage_collection_threshold" => {
                    settings.garbage_collection_threshold =
                        value.parse().ok().filter(|share| *share > 0.0 && *share < 1.0);
                }
                "roundup_power2_divisions" => {
                    if let Some(divisions) = parse_divisions(&format!("[{value}]")) {
                        settings.roundup_divisions = divisions;
                    }
                }
                _ => {}
            }
        }
        Ok(settings)
    }

    /// Fails where PyTorch would refuse these values together.
    pub fn check(&self) -> Result<(), SettingsError> {
        for (key, bytes) in [
            ("max_split_size_mb", self.max_split_bytes),
            ("max_non_split_rounding_mb", self.max_non_split_rounding_bytes),
        ] {
            if let Some(bytes) = bytes.filter(|&bytes| bytes < self.large_segment_bytes) {
                return Err(SettingsError::BadValue {
                    key: key.into(),
                    value: (bytes / MIB).to_string(),
                    wanted: format!("at least {}", self.large_segment_bytes / MIB),
                });
            }
        }
        Ok(())
    }

    fn set(&mut self, item: &str) -> Result<(), SettingsError> {
        let (key, value) =
            item.split_once(':').ok_or_else(|| SettingsError::Malformed { item: item.into() })?;
        let bad = |wanted: &str| SettingsError::BadValue {
            key: key.into(),
            value: value.into(),
            wanted: wanted.into(),
        };
        let mebibytes = || {
            let number = value.parse::<u64>().map_err(|_| bad("a whole number of MiB"))?;
            Ok(number.min(MAX_SETTING_MIB) * MIB)
        };
        let share = value.parse::<f64>().ok().filter(|share| *share > 0.0 && *share <= 1.0);
        match key {
            "expandable_segments" => {
                self.expandable_segments = match value {
                    "True" => true,
                    "False" => false,
                    _ => return Err(bad("True or False")),
                };
            }
            "max_split_size_mb" => self.max_split_bytes = Some(mebibytes()?),
            "max_non_split_rounding_mb" => self.max_non_split_rounding_bytes = Some(mebibytes()?),
            "large_segment_size_mb" => {
                let bytes = Some(mebibytes()?).filter(|&bytes| bytes > OWN_SEGMENT_BYTES);
                self.large_segment_bytes = bytes.ok_or_else(|| bad("above 10"))?;
            }
            "roundup_power2_divisions" => {
                self.roundup_divisions = parse_divisions(value)
                    .ok_or_else(|| bad("a power of two, or a list such as [256:1,512:2,>:4]"))?;
            }
            "garbage_collection_threshold" => {
                let share = share.filter(|&share| share < 1.0);
                self.garbage_collection_threshold =
                    Some(share.ok_or_else(|| bad("above 0 and below 1"))?);
            }
            "per_process_memory_fraction" => {
                let share = share.ok_or_else(|| bad("above 0 and at most 1"))?;
                self.memory_fraction = (share < 1.0).then_some(share);
            }
            "backend" if value == "native" => {}
            "backend" => {
                return Err(SettingsError::OtherBackend {
                    backend: value.escape_debug().collect(),
                });
            }
            _ if key.starts_with("pinned_") || IRRELEVANT.contains(&key) => {}
            _ => return Err(SettingsError::UnknownKey { key: key.into() }),
        }
        Ok(())
    }
}

/// The items of a configuration string that [`Settings`] does not hold. They go into a line for a
/// shell, so one with a character that no setting has is left out.
pub fn unmodelled_items(text: &str) -> impl Iterator<Item = String> + use<> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_:.,[]>+-".contains(c);
    items(text).into_iter().filter(move |item| {
        item.split_once(':').is_some_and(|(key, _)| !MODELLED.contains(&key))
            && item.chars().all(is_plain)
    })
}

/// Splits at the commas outside brackets, and drops white space.
fn items(text: &str) -> Vec<String> {
    let mut in_list = false;
    let text: String = text.split_whitespace().collect();
    let parts = text.split(|c| {
        in_list = c == '[' || (in_list && c != ']');
        c == ',' && !in_list
    });
    parts.filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn parse_divisions(value: &str) -> Option<[u64; ROUNDUP_SLOTS]> {
    let count = |text: &str| text.parse::<u64>().ok().filter(|n| *n == 0 || n.is_power_of_two());
    let Some(list) = value.strip_prefix('[') else {
        return Some([count(value)?; ROUNDUP_SLOTS]);
    };
    let (mut slots, mut next) = ([0; ROUNDUP_SLOTS], 0);
    for entry in list.strip_suffix(']')?.split(',') {
        let (key, divisions) = entry.split_once(':')?;
        let divisions = count(divisions)?;
        if key == ">" {
            slots[next..].fill(divisions);
        } else {
            let slot = (count(key)?.checked_ilog2()? as usize).min(ROUNDUP_SLOTS - 1);
            slots[if next == 0 { 0 } else { slot }..=slot].fill(divisions);
            next = slot + 1;
        }
    }
    Some(slots)
}

impl FromStr for Settings {
    type Err = SettingsError;

    /// Takes `default` for no settings, and a whole `PYTORCH_CUDA_ALLOC_CONF=...` as well.
    fn from_str(text: &str) -> Result<Settings, SettingsError> {
        let text = text.split_once("ALLOC_CONF=").map_or(text, |(_, value)| value);
        let mut settings = Settings::default();
        for item in items(text).iter().filter(|item| *item != "default") {
            settings.set(item)?;
        }
        settings.check()?;
        Ok(settings)
    }
}

/// As PyTorch takes them, or `default`.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mebibytes = |bytes: u64| (bytes / MIB).to_string();
        let table = &self.roundup_divisions;
        let divisions = if table.iter().all(|&divisions| divisions == table[0]) {
            (table[0] > 0).then(|| table[0].to_string())
        } else {
            let entry = |(slot, divisions)| format!("{}:{divisions}", 1 << slot);
            Some(format!("[{}]", table.iter().enumerate().map(entry).collect::<Vec<_>>().join(",")))
        };
        let large = Some(self.large_segment_bytes).filter(|&b| b != DEFAULT_LARGE_SEGMENT_BYTES);
        let items = [
            ("expandable_segments", self.expandable_segments.then(|| "True".to_owned())),
            ("large_segment_size_mb", large.map(mebibytes)),
            ("max_split_size_mb", self.max_split_bytes.map(mebibytes)),
            ("max_non_split_rounding_mb", self.max_non_split_rounding_bytes.map(mebibytes)),
            ("roundup_power2_divisions", divisions),
            (
                "garbage_collection_threshold",
                self.garbage_collection_threshold.map(|t| t.to_string()),
            ),
            ("per_process_memory_fraction", self.memory_fraction.map(|share| share.to_string())),
        ];
        let set = items.into_iter().filter_map(|(key, value)| Some(format!("{key}:{}", value?)));
        let text = set.collect::<Vec<_>>().join(",");
        f.write_str(if text.is_empty() { "default" } else { &text })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Settings {
        text.parse().unwrap()
    }

    #[test]
    fn settings_print_as_they_parse() {
        for text in [
            "default",
            "expandable_segments:True,max_split_size_mb:32",
            "large_segment_size_mb:12,max_split_size_mb:16,max_non_split_rounding_mb:64",
            "roundup_power2_divisions:4",
            "garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
        ] {
            assert_eq!(parse(text).to_string(), text);
        }
        let listed = parse("roundup_power2_divisions:[256:1,1024:2,>:4], pinned_use_x:True");
        assert_eq!(listed.roundup_divisions, [1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 2, 4, 4, 4, 4, 4]);
        assert_eq!(parse(&listed.to_string()), listed);
        assert!(parse("PYTORCH_ALLOC_CONF=expandable_segments : True").expandable_segments);
    }

    #[test]
    fn bad_settings_say_what_is_wrong() {
        for (text, complaint) in [
            ("expandable_segments", "key:value"),
            ("expandable_segments:true", "True or False"),
            ("max_split_size:128", "not a setting"),
            ("max_split_size_mb:19", "at least 20"),
            ("max_split_size_mb:-1", "whole number"),
            ("roundup_power2_divisions:3", "power of two"),
            ("roundup_power2_divisions:[0:2]", "power of two"),
            ("roundup_power2_divisions:[256:2", "power of two"),
            ("garbage_collection_threshold:1", "below 1"),
            ("per_process_memory_fraction:NaN", "at most 1"),
            ("backend:cudaMallocAsync", "not the caching allocator"),
        ] {
            let error = text.parse::<Settings>().unwrap_err().to_string();
            assert!(error.contains(complaint), "{text}: {error}");
        }
    }

    #[test]
    fn requests_round_as_in_pytorch() {
        let (plain, quarters) = (Settings::default(), parse("roundup_power2_divisions:4"));
        assert_eq!([0, 512, 513, MIB + 1].map(|n| plain.round(n)), [512, 512, 1024, MIB + 512]);
        assert_eq!([2048, 4097, 1200 * MIB].map(|n| quarters.round(n)), [2048, 5120, 1280 * MIB]);
        assert_eq!(plain.segment_bytes(plain.round(2_000_000_001)), 2_000_683_008);
        assert_eq!(Settings { padding_bytes: 32, ..plain }.round(512), 1024);
    }

    #[test]
    fn a_snapshots_own_values_win_over_its_string() {
        let stated = [
            ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,max_non_split_rounding_mb:40,new:1"),
            ("max_split_size", "-1"),
            ("expandable_segments", "True"),
            ("garbage_collection_threshold", "0.0"),
            ("roundup_power2_divisions", "1:2,2:0"),
        ];
        let settings = Settings::recorded(&stated.map(|(k, v)| (k.into(), v.into()))).unwrap();
        let expected =
            "expandable_segments:True,max_non_split_rounding_mb:40,roundup_power2_divisions:[1:2]";
        assert_eq!(settings, parse(expected));
    }
}
