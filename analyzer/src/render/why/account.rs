//! Where the memory went, who holds it, and what pins the idle part.

use crate::analysis::sites::Site;
use crate::analysis::top::By;
use crate::diagnose::why::Account;
use crate::render::site_lines::label;
use crate::render::text::{Table, indented, line, shorten};
use crate::units::{MIB, count, counted, duration, percent, size};

const MOST_SITE_CHARS: usize = 70;

/// The time, step and phase, as far as they are known.
pub fn when(time_us: Option<u64>, step: Option<u64>, phase: Option<&str>) -> Option<String> {
    let facts = [
        time_us.map(|us| format!("{} into the trace", duration(us))),
        step.map(|step| format!("step {step}")),
        phase.map(|phase| format!("phase {}", shorten(phase, 120))),
    ];
    Some(facts.into_iter().flatten().collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
}

/// `in_private_pool` says where the request was made.
pub fn text(account: &Account, in_private_pool: bool) -> String {
    let parts = &account.parts;
    let other_pools = if in_private_pool {
        "idle outside the request's private pool"
    } else {
        "idle in private pools (CUDA graphs, MemPool)"
    };
    let rows = [
        (Some(parts.live_bytes), "live"),
        (parts.rounding_bytes, "rounding of live blocks"),
        (Some(parts.pending_bytes), "pending: freed, and still in use on another stream"),
        (parts.idle_pinned_bytes, "idle in segments that also hold live blocks"),
        (parts.idle_cached_bytes, "idle in wholly free segments"),
        (parts.idle_other_streams_bytes, "idle on other streams"),
        (parts.idle_other_pools_bytes, other_pools),
        (Some(parts.idle_unlocated_bytes), "idle in the pool"),
        (parts.outside_pool_bytes, "outside the pool"),
        (Some(parts.outside_or_free_bytes), "outside the pool, or free"),
        (parts.free_bytes, "free"),
        (Some(parts.beyond_cap_bytes), "free, but beyond the memory fraction"),
    ];
    let mut out = breakdown(parts.total_bytes, "", &rows);
    if let (Some(holders), Some(by)) = (&account.holder_rows, account.holders_by) {
        out += &sites("Largest holders", holders, by, account.holders_are_estimated, "");
        if let Some(bytes) = account.unlisted_bytes.filter(|&bytes| bytes > 0) {
            let lead = if holders.is_empty() { "\n" } else { "  and " };
            out += &format!(
                "{lead}{} in blocks whose allocation the trace does not hold\n",
                size(bytes)
            );
        }
    }
    // Pins are worth a look only if they hold a fair part of something that matters.
    let matters =
        |idle_bytes: u64| idle_bytes >= (parts.idle_bytes() / 20).max(parts.total_bytes / 500);
    let mut pins = Table::new([">Idle", ">Pinned by", ">Blocks", "Call site"]);
    for pin in account.pins.iter().filter(|pin| matters(pin.idle_bytes)) {
        let site =
            shorten(pin.site.as_deref().unwrap_or("(no stack)"), MOST_SITE_CHARS).into_owned();
        pins.row([size(pin.idle_bytes), size(pin.live_bytes), count(pin.blocks), site]);
    }
    if !pins.is_empty() {
        out += &format!("\nSmall blocks that pin idle memory\n{}", indented(&pins));
    }
    out
}

/// The parts that are known and not empty, in one unit so that they can be seen to add up.
pub fn breakdown(total_bytes: u64, when: &str, rows: &[(Option<u64>, &str)]) -> String {
    let amount = |bytes: u64| match total_bytes / MIB {
        0..10 => format!("{} B", count(bytes)),
        _ if (1..MIB / 10).contains(&bytes) => size(bytes),
        _ => {
            let tenths = (u128::from(bytes) * 10 + u128::from(MIB / 2)) / u128::from(MIB);
            format!("{}.{} MiB", count((tenths / 10) as u64), tenths % 10)
        }
    };
    let total = amount(total_bytes);
    let mut out = line(&format!("Where the {total} went{when}"));
    for (index, &(bytes, label)) in rows.iter().enumerate() {
        if let Some(bytes) = bytes.filter(|&bytes| bytes > 0 || index == 0) {
            let share = percent(bytes as f64 / total_bytes.max(1) as f64);
            out += &format!("  {:>width$}  {share:>6}  ", amount(bytes), width = total.len());
            out += &line(label);
        }
    }
    out
}

pub fn sites(title: &str, sites: &[Site], by: By, estimated: bool, sign: &str) -> String {
    if sites.is_empty() {
        return String::new();
    }
    let about = if estimated { "~" } else { "" };
    let amounts: Vec<_> = (sites.iter())
        .map(|site| {
            (
                format!("{about}{sign}{}", size(site.bytes)),
                format!("{about}{}", counted(site.blocks, "block")),
            )
        })
        .collect();
    let bytes_width = amounts.iter().map(|amount| amount.0.len()).max().unwrap_or(0);
    let blocks_width = amounts.iter().map(|amount| amount.1.len()).max().unwrap_or(0);
    let note = match by {
        By::Size => ", by block size",
        _ if estimated => " (estimated)",
        _ => "",
    };
    let mut out = format!("\n{title}{note}\n");
    for (site, (bytes, blocks)) in sites.iter().zip(amounts) {
        let name = label(site, MOST_SITE_CHARS);
        out += &line(&format!("  {bytes:>bytes_width$}  {blocks:<blocks_width$}  {name}"));
    }
    out
}
