//! The words by which the command line names the variants of the library's enums.

use clap::builder::PossibleValue;

use crate::analysis::chart::{Gauge, XAxis};
use crate::analysis::top::{By, Sort};
use crate::diagnose::trend::{Measure, Rule};
use crate::export::table::Separator;
use crate::input::{DateOrder, Decimal};
use crate::render::text::Format;

/// Each line is `Variant = "word" | "alias": "help",` where the alias and the help are optional.
macro_rules! words {
    ($name:ident { $($variant:ident = $word:literal $(| $alias:literal)* $(: $help:literal)?,)+ }) => {
        impl clap::ValueEnum for $name {
            fn value_variants<'a>() -> &'a [Self] {
                &[$($name::$variant),+]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(match self {
                    $($name::$variant => PossibleValue::new($word)$(.alias($alias))*$(.help($help))?,)+
                })
            }
        }
    };
}

words!(Format {
    Text = "text",
    Tsv = "tsv",
    Csv = "csv",
    Markdown = "markdown" | "md",
});

words!(Separator {
    Tab = "tsv",
    Comma = "csv",
});

words!(DateOrder {
    DayFirst = "day-first",
    MonthFirst = "month-first",
});

words!(Decimal {
    Point = "point",
    Comma = "comma",
});

words!(By {
    Site = "site": "The innermost line of your own code",
    Stack = "stack": "The whole call stack",
    Phase = "phase": "The phase in which a block was allocated",
    Step = "step": "The step in which a block was allocated",
    Thread = "thread": "The thread that allocated a block",
    Size = "size": "The block's exact size",
    Role = "role": "What a tensor is for: parameters, gradients, optimizer, activations and so on",
    Module = "module": "The module of a PyTorch model, such as transformer.h.3.mlp",
});

words!(Sort {
    Bytes = "bytes": "The memory that is live at the moment",
    Allocations = "allocations": "The number of allocations",
    Temporary = "temporary": "The number of blocks that were freed at once",
});

words!(Measure {
    Reserved = "reserved",
    Rss = "rss",
    Cgroup = "cgroup",
    Machine = "machine",
    Device = "device": "The memory in use on the fullest GPU",
});

words!(Rule {
    Default = "default": "Weighs a lasting slope against warm-up, cycles, steps and the series' own noise",
    Thresholds = "thresholds": "The fixed MiB thresholds that older scripts use",
});

words!(XAxis {
    Seq = "seq" | "sequence": "Sequence ids",
    Time = "time": "Time since the start",
});

words!(Gauge {
    Rss = "rss": "The process's resident memory",
    Cgroup = "cgroup": "The cgroup's usage and limit",
    Machine = "machine": "The machine's used memory",
    Device = "device" | "gpu": "The GPUs' used memory",
});
