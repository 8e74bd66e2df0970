//! The directives of a module, and the outline of each kernel.

use std::collections::HashMap;

use emulated_simt::Kernel;

use crate::decode::instruction;
use crate::execute::{Action, Instruction};
use crate::kernel::kernel;
use crate::operands::{Declaration, Operands, Scope};
use crate::spaces::Space;
use crate::tokens::{Parsed, Tokens, unexpected};
use crate::types::{Class, Type};

/// Why a module was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} of the PTX: {problem}")]
pub struct ParseError {
    /// Counted from 1.
    pub line: u32,
    /// What is wrong there.
    pub problem: String,
}

/// A parsed module.
#[derive(Clone, Debug)]
pub struct Module {
    /// The major and minor version of its instruction set.
    pub version: (u32, u32),
    /// The least compute capability that runs it: 70 for `sm_70`.
    pub target: u32,
    kernels: HashMap<String, Kernel>,
}

impl Module {
    /// Parses and checks the whole of `text`.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let mut tokens = Tokens::new(text);
        directives(&mut tokens).map_err(|problem| ParseError { line: tokens.line, problem })
    }

    /// The entry called `name`.
    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        self.kernels.get(name).cloned()
    }
}

fn directives(tokens: &mut Tokens) -> Parsed<Module> {
    tokens.expect(".version")?;
    let word = tokens.take();
    let version = word
        .split_once('.')
        .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()))
        .ok_or_else(|| unexpected("a version", word))?;
    tokens.expect(".target")?;
    let word = tokens.take();
    let target = word
        .strip_prefix("sm_")
        .and_then(|number| number.parse().ok())
        .ok_or_else(|| unexpected("a target", word))?;
    tokens.expect(".address_size")?;
    tokens.expect("64")?;

    let (mut kernels, mut shared) = (HashMap::new(), Vec::new());
    loop {
        tokens.accept(".visible");
        match tokens.take() {
            "" => return Ok(Module { version, target, kernels }),
            // NVRTC emits variables that nothing uses. An operand that names one is refused.
            ".global" => skip_statement(tokens)?,
            ".shared" => {
                shared.push(declaration(tokens, Space::Shared)?);
                tokens.expect(";")?;
            }
            ".entry" => {
                let name = tokens.word()?;
                if kernels.contains_key(name) {
                    return Err(format!("`{name}` is defined twice"));
                }
                kernels.insert(name.to_owned(), entry(tokens, name, &shared)?);
            }
            other => return Err(format!("`{other}` is not a supported directive")),
        }
    }
}

fn skip_statement(tokens: &mut Tokens) -> Parsed<()> {
    loop {
        match tokens.take() {
            ";" => return Ok(()),
            "" => return Err(unexpected("`;`", "")),
            _ => {}
        }
    }
}

fn declared_type(tokens: &mut Tokens) -> Parsed<Type> {
    let word = tokens.take();
    word.strip_prefix('.').and_then(Type::named).ok_or_else(|| unexpected("a type", word))
}

fn declaration<'a>(tokens: &mut Tokens<'a>, space: Space) -> Parsed<Declaration<'a>> {
    let alignment = if tokens.accept(".align") { Some(tokens.integer()? as usize) } else { None };
    let (of, name) = (declared_type(tokens)?, tokens.word()?);
    let mut bytes = of.bits as usize / 8;
    let alignment = alignment.unwrap_or(bytes);
    if tokens.accept("[") {
        bytes = bytes.saturating_mul(tokens.integer()? as usize);
        tokens.expect("]")?;
    }
    if of.class == Class::Predicate || bytes == 0 || !alignment.is_power_of_two() {
        return Err(format!("`{name}` is a predicate, is empty or has a bad alignment"));
    }
    Ok(Declaration { name, space, bytes, alignment })
}

fn entry<'a>(tokens: &mut Tokens<'a>, name: &str, shared: &[Declaration<'a>]) -> Parsed<Kernel> {
    let mut scope = Scope::default();
    scope.outer = shared.to_vec();
    tokens.expect("(")?;
    while !tokens.accept(")") {
        if scope.parameters.words() > 0 {
            tokens.expect(",")?;
        }
        tokens.expect(".param")?;
        scope.declare(declaration(tokens, Space::Parameter)?)?;
    }
    let mut most_threads = None;
    while !tokens.accept("{") {
        match tokens.take() {
            ".maxntid" => {
                most_threads = Some(tokens.integer()? as u32);
                [",", "1", ",", "1"].iter().try_for_each(|word| tokens.expect(word))?;
            }
            ".minnctapersm" => drop(tokens.integer()?),
            other => return Err(unexpected("`{`", other)),
        }
    }

    let mut code = Vec::new();
    loop {
        if tokens.accept("{") {
            scope.inner.push(Vec::new());
            continue;
        }
        if tokens.accept("}") {
            match scope.inner.pop() {
                Some(_) => continue,
                None => break,
            }
        }
        let mut guard = None;
        if tokens.accept("@") {
            let wanted = !tokens.accept("!");
            guard = Some((scope.register(tokens.word()?, Type::PREDICATE)?, wanted));
        }
        let (word, line) = (tokens.word()?, tokens.line);
        match word {
            ".pragma" if guard.is_none() => skip_statement(tokens)?,
            ".shared" if guard.is_none() => {
                scope.declare(declaration(tokens, Space::Shared)?)?;
                tokens.expect(";")?;
            }
            ".reg" if guard.is_none() => {
                let (of, prefix) = (declared_type(tokens)?, tokens.word()?);
                if tokens.accept("<") {
                    scope.declare_registers(prefix, of, tokens.integer()?)?;
                    tokens.expect(">")?;
                } else {
                    scope.declare_inner(prefix, of)?;
                }
                tokens.expect(";")?;
            }
            label if guard.is_none() && tokens.accept(":") => scope.place(label, code.len())?,
            opcode => {
                let mut operands = Operands::new(tokens, &mut scope);
                let (action, usage) = (instruction(opcode, &mut operands)?, operands.usage(opcode));
                tokens.expect(";")?;
                code.push(Instruction { line, guard, action, usage });
            }
        }
    }
    for Instruction { line, action, .. } in &mut code {
        if let Action::Branch { target, .. } = action {
            *target = scope.position(*target).inspect_err(|_| tokens.line = *line)?;
        }
    }
    Ok(kernel(name, scope.parameters, scope.shared, scope.layout, code, most_threads))
}
