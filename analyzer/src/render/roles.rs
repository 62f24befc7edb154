//! Roles and modules as text.

use super::text::{Table, capitalized, indented, line, paragraph};
use crate::analysis::roles::{Breakdown, ByRole, LargeTensor, Role, Row};
use crate::diagnose::role_advice::{Advice, Usage};
use crate::units::{count, percent, size, size_change};

/// Smaller shares of a moment are not named in a sentence, and smaller tensors not listed.
const LEAST_SHARE: u64 = 50;

/// Such as `1.20 GiB of activations (60.0%), 400 MiB of optimizer state (20.0%) and ...`.
fn sentence(bytes: &ByRole) -> String {
    let whole = bytes.total().max(1);
    let named = bytes.ranked().into_iter().filter(|own| own.1 > whole / LEAST_SHARE);
    let part = |(role, own): (Role, u64)| {
        let what = match role {
            Role::Optimizer => "optimizer state",
            Role::Other => "other memory",
            role => role.name(),
        };
        format!("{} of {what} ({:.0}%)", size(own), own as f64 * 100.0 / whole as f64)
    };
    let mut parts: Vec<String> = named.map(part).collect();
    let last = parts.pop().unwrap_or_else(|| "nothing".to_owned());
    if parts.is_empty() { last } else { format!("{} and {last}", parts.join(", ")) }
}

/// The section that `why` gives to roles.
pub fn section(usage: &Usage, with_advice: bool) -> String {
    let bytes = &usage.split.bytes;
    let mut table = Table::new([">Bytes", ">Share", "Role"]);
    for (role, own) in bytes.ranked() {
        table.row([size(own), percent(own as f64 / bytes.total() as f64), role.name().to_owned()]);
    }
    let inferred =
        if usage.split.inferred { ", as inferred from stacks and lifetimes" } else { "" };
    let title = line(&format!("What the tensors in {} are for{inferred}", usage.pool));
    let advice = usage.advice.iter().filter(|_| with_advice);
    title + &indented(&table) + &advice.map(|own| paragraph("  - ", &own.text)).collect::<String>()
}

pub fn headline(found: &Breakdown) -> String {
    let (pool, at, held) = (&found.pool, &found.at.description, sentence(&found.roles.bytes));
    let inferred = if found.roles.inferred { " The roles are inferred." } else { "" };
    format!("At {at}, pool {pool} holds {held}.{inferred}")
}

/// With the number of repeated layers that the row sums.
pub fn module_name(row: &Row) -> String {
    match row.layers.len() {
        0 | 1 => row.name.clone(),
        layers => format!("{} ({layers} layers)", row.name),
    }
}

/// Such as `6 × float32[768, 3072] in h.*.mlp.weight`.
pub fn tensor_name(tensor: &LargeTensor) -> String {
    let times = if tensor.count > 1 { format!("{} × ", tensor.count) } else { String::new() };
    // The modules of a `Sequential` have only numbers for names.
    let place = match tensor.name.chars().next() {
        None => "",
        Some(first) if first.is_ascii_digit() => " in module ",
        Some(_) => " in ",
    };
    format!("{times}{}{place}{}", tensor.form, tensor.name)
}

pub fn breakdown(found: &Breakdown, advice: &[Advice]) -> String {
    let (pool, at) = (&found.pool, &found.at.description);
    let filter = found.filter.as_ref().map(|filter| format!(" with {filter}")).unwrap_or_default();
    let mut out = match &found.since {
        Some(since) => line(&format!("Pool {pool} from {} to {at}{filter}", since.description)),
        None if found.filter.is_some() => {
            line(&format!("Pool {pool} at {at}: {}{filter}", size(found.live_bytes)))
        }
        None => {
            paragraph("", &headline(found))
                + &advice.iter().map(|own| paragraph("- ", &own.text)).collect::<String>()
        }
    };
    if found.sites.is_empty() {
        return out + "\nNo known block is live.\n";
    }
    // A module's row also shows the roles that matter anywhere.
    let is_by_role = found.by == "role";
    let matters = |role: &Role| found.roles.bytes[*role] > found.live_bytes / LEAST_SHARE;
    let roles: Vec<Role> =
        Role::ALL.into_iter().filter(|role| !is_by_role && matters(role)).collect();
    let first: &[&str] = if found.since.is_some() {
        &[">Change", ">Before", ">After"]
    } else {
        &[">Bytes", ">Share", ">Blocks"]
    };
    let by_role = roles.iter().map(|role| format!(">{}", capitalized(role.name())));
    let header =
        first.iter().map(|name| name.to_string()).chain(by_role).chain([capitalized(found.by)]);
    let mut table = Table::new(header);
    let note =
        |text: String| vec![String::new(); first.len() + roles.len()].into_iter().chain([text]);
    for row in &found.sites {
        let own = roles
            .iter()
            .map(|&role| Some(row.roles[role]).filter(|&b| b > 0).map(size).unwrap_or_default());
        let name = module_name(row);
        table.row(figures(row, found.live_bytes).into_iter().chain(own).chain([name]));
        if let Some((path, bytes)) = outstanding_layer(row) {
            table.row(note(format!("  {} of it in {path}", size(bytes))));
        }
        let padding_bytes = found.roles.padding_bytes;
        let is_whole = found.since.is_none() && found.filter.is_none();
        if is_by_role && is_whole && row.name == Role::Other.name() && padding_bytes > 0 {
            table.row(note(format!("  {}: the allocator's padding", size(padding_bytes))));
        }
        let large = row
            .tensors
            .iter()
            .filter(|own| is_by_role && own.bytes > found.live_bytes / LEAST_SHARE);
        for tensor in large {
            table.row(note(format!("  {}: {}", size(tensor.bytes), tensor_name(tensor))));
        }
    }
    if found.other_sites > 0 {
        let more = format!(
            "({} more with {}; --limit 0 shows all)",
            count(found.other_sites as u64),
            size(found.other_bytes)
        );
        table.row(note(more));
    }
    out += "\n";
    out + &table.to_string()
}

fn figures(row: &Row, whole_bytes: u64) -> [String; 3] {
    match row.before_bytes {
        Some(before) => [
            size_change(i128::from(row.after_bytes) - i128::from(before)),
            size(before),
            size(row.after_bytes),
        ],
        None => [
            size(row.bytes),
            percent(row.bytes as f64 / whole_bytes.max(1) as f64),
            count(row.blocks),
        ],
    }
}

/// The repeated layer that holds half as much again as the average of its kind.
fn outstanding_layer(row: &Row) -> Option<(&str, u64)> {
    let (path, &bytes) = row.layers.iter().max_by_key(|layer| layer.1)?;
    (bytes / 3 * 2 > row.after_bytes / row.layers.len() as u64).then_some((path, bytes))
}
