//! The page's section on what a training job's tensors are for.

use serde_json::{Value, json};

use super::section::{Cells, Section};
use crate::analysis::roles::{Breakdown, Role, Row};
use crate::diagnose::report::{RolesView, View};
use crate::diagnose::role_advice::advice;
use crate::render::roles::{headline, module_name, tensor_name};
use crate::render::text::capitalized;
use crate::units::{counted, size};

pub fn section(view: &View) -> Option<Section> {
    let RolesView { chart, by_role, by_module } = view.roles.as_ref()?;
    let mut section = Section::new("roles", "Roles", "What the tensors are for");
    section.text(headline(by_role));
    advice(&by_role.roles).into_iter().for_each(|own| section.text(own.text));
    by_role.remarks.iter().for_each(|remark| section.note(capitalized(remark) + "."));
    if let Some(chart) = chart {
        let bands = chart.bands.iter().map(|(role, bytes)| (role.name().to_owned(), bytes.clone()));
        section.stacked("Tensors by role", chart.timeline.axis, chart.x.clone(), bands.collect());
    }

    let tensors = by_role.sites.iter().flat_map(|row| &row.tensors);
    let mut tensors: Vec<_> = tensors.collect();
    tensors.sort_by_key(|own| std::cmp::Reverse(own.bytes));
    if !tensors.is_empty() {
        let columns = [("Holds", Cells::Bytes), ("Role", Cells::Word), ("Tensors", Cells::Long)];
        let rows = tensors.iter().map(|own| json!([own.bytes, own.role, tensor_name(own)]));
        section.table("tensors", "The largest tensors of each role", &columns, rows);
    }
    by_module.iter().for_each(|found| add_modules(&mut section, found));
    Some(section)
}

fn add_modules(section: &mut Section, found: &Breakdown) {
    let names = Role::ALL.map(|role| capitalized(role.name()));
    let mut columns = vec![("Holds", Cells::Bytes)];
    columns.extend(names.iter().map(|name| (name.as_str(), Cells::Bytes)));
    columns.push(("Module", Cells::Long));
    let cells = |row: &Row| -> Value {
        let roles = Role::ALL.map(|role| json!(Some(row.roles[role]).filter(|&bytes| bytes > 0)));
        [json!(row.bytes)].into_iter().chain(roles).chain([json!(module_name(row))]).collect()
    };
    section.table("modules", "Tensors by module", &columns, found.sites.iter().map(cells));
    if found.other_sites > 0 {
        let (bytes, more) = (size(found.other_bytes), found.other_sites as u64);
        let more = counted(more, "smaller module");
        section.note(format!("{bytes} more is in {more}. `poolscope top --by module` lists them."));
    }
}
