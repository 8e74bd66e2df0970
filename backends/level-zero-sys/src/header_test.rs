//! Compiles C that compares every declaration with the official header.
//!
//! `LEVEL_ZERO_INCLUDE` names the header's directory, if it is not Debian's. What is declared as
//! `newer` is compared if that header has it, and listed if not.

use std::ffi::CStr;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::{constants, functions, integers, types};

/// An item, and what must be true of it in C.
pub struct Declaration {
    name: &'static str,
    conditions: Vec<String>,
}

impl Declaration {
    pub fn sized<T>(name: &'static str) -> Self {
        let size = format!("sizeof({name}) == {}", size_of::<T>());
        Self { name, conditions: vec![size, format!("_Alignof({name}) == {}", align_of::<T>())] }
    }

    pub fn field<T>(mut self, field: &str, rust_type: &str, offset: usize) -> Self {
        let (name, field) = (self.name, field.trim_start_matches("r#"));
        let member = format!("(({name} *)0)->{field}");
        self.conditions.extend([
            format!("offsetof({name}, {field}) == {offset}"),
            format!("sizeof({member}) == {}", size_of::<T>()),
            has_type(&member, &c_type(rust_type)),
        ]);
        self
    }

    pub fn constant(name: &'static str, value: u64) -> Self {
        Self { name, conditions: vec![format!("{name} == {value}")] }
    }

    pub fn string(name: &'static str, value: &CStr) -> Self {
        Self { name, conditions: vec![format!("__builtin_strcmp({name}, {value:?}) == 0")] }
    }

    pub fn function(name: &'static str, parameters: &[&str], output: &str) -> Self {
        let parameters: Vec<_> = parameters.iter().map(|parameter| c_type(parameter)).collect();
        let signature = format!("{output} ({})", parameters.join(", "));
        Self { name, conditions: vec![has_type(name, &signature)] }
    }
}

fn has_type(expression: &str, c_type: &str) -> String {
    format!("__builtin_types_compatible_p(__typeof__({expression}), {c_type})")
}

fn c_type(rust_type: &str) -> String {
    let rust_type = rust_type.trim();
    if let Some(pointee) = rust_type.strip_prefix("*mut") {
        return format!("{} *", c_type(pointee));
    }
    if let Some(pointee) = rust_type.strip_prefix("*const") {
        return format!("{} const *", c_type(pointee));
    }
    if let Some((element, length)) = rust_type.trim_matches(['[', ']']).split_once(';') {
        return format!("{}[{length}]", c_type(element));
    }
    match rust_type {
        "u8" | "u32" | "u64" => format!("uint{}_t", &rust_type[1..]),
        "i32" | "i64" => format!("int{}_t", &rust_type[1..]),
        "usize" => "size_t".into(),
        other => other.trim_start_matches("c_").into(),
    }
}

fn include_directory() -> PathBuf {
    env::var_os("LEVEL_ZERO_INCLUDE").map_or("/usr/include/level_zero".into(), PathBuf::from)
}

const HEADERS: [&str; 2] = ["ze_api.h", "loader/ze_loader.h"];

/// The compiler's complaints, if it has any.
fn compare(declarations: &[Declaration]) -> Result<(), String> {
    let mut source = String::from("#include <stdbool.h>\n#include <stddef.h>\n");
    source.extend(HEADERS.map(|header| format!("#include <{header}>\n")));
    for condition in declarations.iter().flat_map(|declaration| &declaration.conditions) {
        source += &format!("_Static_assert({condition}, {condition:?});\n");
    }
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("declarations.c");
    fs::write(&file, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-I"]).arg(include_directory()).arg(file);
    let output = compiler.output().expect("a C compiler");
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn every_declaration_matches_the_header() {
    let text = HEADERS.map(|header| fs::read_to_string(include_directory().join(header)));
    let text = text.map(|text| text.expect("the header, from libze-dev")).concat();
    let required = [
        types::handles(),
        integers::integers(),
        types::structs(),
        constants::results(),
        constants::constants(),
        constants::strings(),
        functions::required(),
    ];
    let newer = [
        types::newer_structs(),
        constants::newer_constants(),
        constants::newer_strings(),
        functions::newer(),
    ];
    let (present, absent): (Vec<_>, Vec<_>) =
        newer.into_iter().flatten().partition(|declaration| text.contains(declaration.name));
    for declaration in absent {
        eprintln!("not compared, as the header is older: {}", declaration.name);
    }
    let all: Vec<_> = required.into_iter().flatten().chain(present).collect();
    compare(&all).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn a_wrong_declaration_is_caught() {
    let group_count = || Declaration::sized::<types::ze_group_count_t>("ze_group_count_t");
    for wrong in [
        Declaration::sized::<u64>("ze_result_t"),
        group_count().field::<u32>("groupCountY", "u32", 0),
        group_count().field::<i32>("groupCountY", "c_int", 4),
        Declaration::constant("ZE_RESULT_NOT_READY", 2),
        Declaration::string("ZE_RELAXED_ALLOCATION_LIMITS_EXP_NAME", c"other"),
        Declaration::function("zeMemFree", &["ze_driver_handle_t", "*mut c_void"], "ze_result_t"),
    ] {
        let (name, complaints) = (wrong.name, compare(&[wrong]));
        assert!(complaints.is_err_and(|text| text.contains("static assertion failed")), "{name}");
    }
}

/// The macros describe what they declare, and a list that goes unused is a warning.
#[test]
fn nothing_is_declared_outside_the_macros() {
    for source in
        [include_str!("constants.rs"), include_str!("functions.rs"), include_str!("types.rs")]
    {
        assert!(!source.contains("pub "));
    }
}
