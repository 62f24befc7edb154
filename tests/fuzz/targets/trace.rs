#![cfg_attr(fuzzing, no_main)]

poolscope_fuzz::target!(trace);
