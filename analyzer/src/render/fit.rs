//! `fit` as text.

use super::text::{Table, capitalized, line, paragraph};
use crate::analysis::roles::Role;
use crate::diagnose::fit::{Fit, MOST_VALUE, Prediction};
use crate::units::{count, percent, size};

const CPU_FOR_GPU: &str = "These runs were on the CPU. The allocated sizes are what the \
    tensors take there. The reserved sizes, and what fits, are predicted for the same tensors on a \
    GPU. That leaves out the workspaces of cuDNN and cuBLAS, autocast, \
    and kernels that differ there, such as fused attention and optimizers.";

pub fn text(fit: &Fit) -> String {
    let label = &fit.vary;
    let mut out = paragraph("", &conclusion(fit));
    if let Some(better) = &fit.better_setting {
        out +=
            &line(&format!("With this setting, {label} {} fits:", count(better.largest_fitting)));
        out += &line(&format!("  {}", better.line));
    }
    out += &format!("\n{}\n", table(fit));

    let values: Vec<String> = fit.runs.iter().map(|run| count(run.value)).collect();
    let mut basis = format!(
        "The roles are those at each peak, which can move within the step. This comes from pool {} of runs with {label} {}, in which {} of the allocations match.",
        fit.pool,
        values.join(", "),
        percent(fit.matched_share)
    );
    basis += &match &fit.check {
        Some(check) => format!(
            " As a check, the run with {label} {} was predicted from the others: {} against {}, off by {}.",
            count(check.value),
            size(check.predicted_bytes),
            size(check.recorded_bytes),
            percent(check.error().abs())
        ),
        None => " One more run would check the prediction.".to_owned(),
    };
    out += &paragraph("", &basis);
    if fit.from_cpu {
        out += &paragraph("", CPU_FOR_GPU);
    }
    if fit.capacity_bytes.is_some() {
        out += &paragraph(
            "",
            "The capacity is for tensors alone. CUDA's context, NCCL and other processes need their own share of the card, often 0.5 to 1.5 GiB.",
        );
    }
    out
}

fn conclusion(fit: &Fit) -> String {
    let label = &fit.vary;
    let Some((largest, capacity)) = fit.largest_fitting.zip(fit.capacity_bytes.map(size)) else {
        let Some(last) = fit.predictions.last() else { return String::new() };
        return format!(
            "With {label} {}, the peak is {} allocated and {} reserved. Add --capacity to find the largest {label} that fits.",
            count(last.value),
            size(last.peak_allocated_bytes),
            size(last.peak_reserved_bytes)
        );
    };
    let gap = fit.smaller_that_fails.map(|value| {
        format!(
            " It is a close fit: fragmentation makes {} fail although it is smaller.",
            count(value)
        )
    });
    match largest {
        0 => format!("Not even {label} 1 fits in {capacity}."),
        MOST_VALUE.. => format!("Every {label} up to {} fits in {capacity}.", count(largest)),
        _ => format!(
            "The largest {label} that fits in {capacity} is {}.{}",
            count(largest),
            gap.unwrap_or_default()
        ),
    }
}

fn table(fit: &Fit) -> Table {
    let matters =
        |role: &Role| fit.predictions.iter().any(|own| own.roles[*role] > own.roles.total() / 100);
    let roles: Vec<Role> = Role::ALL.into_iter().filter(matters).collect();
    let names = [&*fit.vary, "allocated", "reserved"]
        .into_iter()
        .chain(roles.iter().map(|role| role.name()));
    let header = names.map(|name| format!(">{}", capitalized(name)));
    let mut table = Table::new(header.chain(fit.capacity_bytes.map(|_| "Fits".to_owned())));
    for Prediction {
        value, peak_allocated_bytes, peak_reserved_bytes, fits, roles: bytes, ..
    } in &fit.predictions
    {
        let peaks = [count(*value), size(*peak_allocated_bytes), size(*peak_reserved_bytes)];
        let fits = fits.map(|fits| if fits { "yes" } else { "no" }.to_owned());
        table.row(peaks.into_iter().chain(roles.iter().map(|&role| size(bytes[role]))).chain(fits));
    }
    table
}
