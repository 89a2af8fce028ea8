//! The structure of a PTX file: kernels, declarations, scopes, labels and operands.

use std::collections::HashMap;

use super::{Hopper, Instruction, Kernel, Op, Register, SPECIAL, decode, hopper};

pub(super) enum Operand {
    Value(Register),
    /// `{a, b}`, or `a|b`.
    List(Vec<Register>),
    Memory(Register, u64),
    /// `[map, {x, y}]`.
    Tensor(Register, Vec<Register>),
}

impl Operand {
    fn registers(&self) -> Vec<Register> {
        match self {
            Self::Value(register) | Self::Memory(register, _) => vec![*register],
            Self::List(registers) => registers.clone(),
            Self::Tensor(map, corner) => [&[*map], &corner[..]].concat(),
        }
    }
}

/// Words and single marks, each with its line.
struct Tokens<'a> {
    tokens: Vec<(&'a str, usize)>,
    at: usize,
}

impl<'a> Tokens<'a> {
    fn new(source: &'a str) -> Self {
        let is_word = |character: char| character.is_ascii_alphanumeric() || "_$%.".contains(character);
        let mut tokens = Vec::new();
        for (line, text) in (1..).zip(source.lines()) {
            let mut rest = text.split("//").next().unwrap_or_default().trim_start();
            while let Some(first) = rest.chars().next() {
                // `::` is part of a modifier, and one `:` ends a label.
                let ends = |&(at, next): &(usize, char)| {
                    !(is_word(next) || rest[at..].starts_with("::") || rest[..=at].ends_with("::"))
                };
                let len = if is_word(first) {
                    rest.char_indices().find(ends).map_or(rest.len(), |(at, _)| at)
                } else {
                    first.len_utf8()
                };
                tokens.push((&rest[..len], line));
                rest = rest[len..].trim_start();
            }
        }
        Self { tokens, at: 0 }
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.at).map_or("", |token| token.0)
    }

    fn line(&self) -> usize {
        self.tokens.get(self.at.saturating_sub(1)).map_or(0, |token| token.1)
    }

    fn next(&mut self) -> Result<&'a str, String> {
        let token = self.peek();
        self.at += 1;
        if token.is_empty() { Err("the file ends too soon".into()) } else { Ok(token) }
    }

    fn eat(&mut self, token: &str) -> bool {
        let is_next = self.peek() == token;
        self.at += usize::from(is_next);
        is_next
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.eat(token) { Ok(()) } else { Err(format!("expected `{token}`, not `{}`", self.peek())) }
    }

    fn skip_past(&mut self, token: &str) -> Result<(), String> {
        while self.next()? != token {}
        Ok(())
    }

    fn number(&mut self) -> Result<u64, String> {
        let is_negative = self.eat("-");
        let token = self.next()?;
        let digits = token.trim_end_matches('U');
        let parsed = match digits.split_at_checked(2) {
            Some(("0x" | "0f" | "0F" | "0d" | "0D", hex)) => u64::from_str_radix(hex, 16),
            _ => digits.parse(),
        };
        parsed
            .map(|value| if is_negative { value.wrapping_neg() } else { value })
            .map_err(|_| format!("`{token}` is not a number"))
    }

    /// `[.align N] .type name[[N]]`: the name, the alignment, and the size unless it is left open.
    fn variable(&mut self) -> Result<Variable<'a>, String> {
        let align = if self.eat(".align") { self.number()? as usize } else { 1 };
        let kind = self.next()?;
        let size = kind
            .get(2..)
            .and_then(|bits| bits.parse::<usize>().ok())
            .ok_or_else(|| format!("unknown type `{kind}`"))?
            / 8;
        let name = self.next()?;
        let mut count = Some(1);
        if self.eat("[") {
            count = if self.peek() == "]" { None } else { Some(self.number()? as usize) };
            self.expect("]")?;
        }
        Ok(Variable { name, align: align.max(size), size: count.map(|count| count * size) })
    }
}

#[derive(Clone, Copy)]
struct Variable<'a> {
    name: &'a str,
    align: usize,
    size: Option<usize>,
}

pub(super) fn kernels(source: &str) -> Result<Vec<Kernel>, String> {
    let mut tokens = Tokens::new(source);
    let mut kernels = Vec::new();
    let mut shared = Vec::new();
    let mut is_hopper = false;
    while !tokens.peek().is_empty() {
        let mut item = || match tokens.next()? {
            ".version" => tokens.next().map(drop),
            ".target" => {
                is_hopper = tokens.eat("sm_90a");
                if is_hopper { Ok(()) } else { tokens.expect("sm_80") }
            }
            ".address_size" => tokens.expect("64"),
            ".visible" | ".extern" | ".weak" => Ok(()),
            // Headers declare some. A kernel that uses one is refused for its unknown name.
            ".global" | ".const" => tokens.skip_past(";"),
            ".shared" => {
                shared.push(tokens.variable()?);
                tokens.expect(";")
            }
            ".entry" => Builder {
                tokens: &mut tokens,
                shared: shared.clone(),
                kernel: Kernel { is_hopper, ..Kernel::default() },
                names: Names::default(),
            }
            .build()
            .map(|kernel| kernels.push(kernel)),
            other => Err(format!("unknown directive `{other}`")),
        };
        item().map_err(|cause| format!("line {}: {cause}", tokens.line()))?;
    }
    Ok(kernels)
}

#[derive(Default)]
struct Names<'a> {
    /// The open scopes, outermost first. Inline assembly opens its own, and reuses names in them.
    scopes: Vec<usize>,
    scopes_opened: usize,
    registers: HashMap<(usize, &'a str), Register>,
    /// Declarations such as `%r<40>`. A member gets its register when it is first used.
    families: HashMap<(usize, &'a str), u64>,
    labels: HashMap<(usize, &'a str), usize>,
    /// Instructions that wait for a label, and the scopes that they can see.
    branches: Vec<(usize, &'a str, Vec<usize>)>,
    constants: HashMap<u64, Register>,
    /// Registers that hold the address of dynamic shared memory, once that is known, and its alignment.
    dynamic: Vec<(Register, usize)>,
}

struct Builder<'a, 'b> {
    tokens: &'b mut Tokens<'a>,
    /// Variables get their place when first used, since a file declares those of all its kernels.
    shared: Vec<Variable<'a>>,
    kernel: Kernel,
    names: Names<'a>,
}

impl<'a> Builder<'a, '_> {
    fn build(mut self) -> Result<Kernel, String> {
        self.kernel.name = self.tokens.next()?.into();
        self.kernel.registers.resize(3 * SPECIAL.len(), 0);
        self.names.scopes.push(0);
        self.tokens.expect("(")?;
        while self.tokens.eat(".param") {
            let Variable { name, align, size } = self.tokens.variable()?;
            let offset =
                self.kernel.parameters.last().map_or(0, |(offset, size)| offset + size).next_multiple_of(align);
            self.kernel.parameters.push((offset, size.ok_or("a parameter needs a size")?));
            let register = self.constant(offset as u64);
            self.names.registers.insert((0, name), register);
            self.tokens.eat(",");
        }
        self.tokens.expect(")")?;
        if self.tokens.eat(".maxntid") {
            let mut threads = self.tokens.number()?;
            while self.tokens.eat(",") {
                threads *= self.tokens.number()?;
            }
            self.kernel.max_threads = Some(threads as usize);
        }
        // It only steers the allocation of registers.
        if self.tokens.eat(".minnctapersm") {
            self.tokens.number()?;
        }
        if self.tokens.peek() != "{" {
            return Err(format!("unknown directive `{}`", self.tokens.peek()));
        }
        self.statement()?;
        while self.names.scopes.len() > 1 {
            self.statement()?;
        }
        self.finish()
    }

    fn finish(self) -> Result<Kernel, String> {
        let Self { mut kernel, names, tokens, .. } = self;
        for (index, label, scopes) in names.branches {
            let target = scopes.iter().rev().find_map(|&scope| names.labels.get(&(scope, label)));
            kernel.code[index].op = Op::Branch(*target.ok_or_else(|| format!("unknown label `{label}`"))?);
        }
        kernel.code.push(Instruction { guard: None, op: Op::Exit, line: tokens.line(), registers: Vec::new() });
        let align = names.dynamic.iter().map(|&(_, align)| align).max().unwrap_or(1);
        kernel.static_shared = kernel.static_shared.next_multiple_of(align);
        for &(register, _) in names.dynamic.iter() {
            kernel.registers[register] = kernel.static_shared as u64;
        }
        Ok(kernel)
    }

    fn statement(&mut self) -> Result<(), String> {
        let scope = self.names.scopes[self.names.scopes.len() - 1];
        match self.tokens.next()? {
            "{" => {
                self.names.scopes_opened += 1;
                self.names.scopes.push(self.names.scopes_opened);
            }
            "}" => _ = self.names.scopes.pop(),
            ".pragma" => self.tokens.skip_past(";")?,
            ".shared" => {
                self.shared.push(self.tokens.variable()?);
                self.tokens.expect(";")?;
            }
            ".reg" | ".reg.b16" | ".reg.b32" | ".reg.pred" => self.declare_registers(scope)?,
            label if self.tokens.eat(":") => _ = self.names.labels.insert((scope, label), self.kernel.code.len()),
            "@" => {
                let is_negated = self.tokens.eat("!");
                let guard = self.value()?;
                let opcode = self.tokens.next()?;
                self.instruction(opcode, Some((guard, is_negated)))?;
            }
            opcode => self.instruction(opcode, None)?,
        }
        Ok(())
    }

    fn declare_registers(&mut self, scope: usize) -> Result<(), String> {
        if self.tokens.peek().starts_with('.') {
            self.tokens.next()?;
        }
        loop {
            let name = self.tokens.next()?;
            if self.tokens.eat("<") {
                self.names.families.insert((scope, name), self.tokens.number()?);
                self.tokens.expect(">")?;
            } else {
                let register = self.register(u64::MAX);
                self.names.registers.insert((scope, name), register);
            }
            if !self.tokens.eat(",") {
                return self.tokens.expect(";");
            }
        }
    }

    fn instruction(&mut self, opcode: &str, guard: Option<(Register, bool)>) -> Result<(), String> {
        let line = self.tokens.line();
        let mut operands = Vec::new();
        let op = if opcode == "bra" || opcode == "bra.uni" {
            self.names.branches.push((self.kernel.code.len(), self.tokens.next()?, self.names.scopes.clone()));
            Op::Exit
        } else if opcode.starts_with('.') {
            return Err(format!("unknown directive `{opcode}`"));
        } else {
            while self.tokens.peek() != ";" && (operands.is_empty() || self.tokens.eat(",")) {
                operands.push(self.operand()?);
            }
            let hopper = self.kernel.is_hopper.then(|| hopper::decode(opcode, &operands, &self.kernel.registers));
            (hopper.flatten().map(Op::Hopper).or_else(|| decode::decode(opcode, &operands, &self.kernel.registers)))
                .ok_or_else(|| format!("unknown instruction `{opcode}`, or these operands for it"))?
        };
        let is_tracked = self.kernel.is_hopper && !matches!(op, Op::Hopper(Hopper::Wgmma(_)));
        let registers = operands.iter().filter(|_| is_tracked).flat_map(Operand::registers).collect();
        self.kernel.code.push(Instruction { guard, op, line, registers });
        self.tokens.expect(";")
    }

    fn operand(&mut self) -> Result<Operand, String> {
        if self.tokens.eat("[") {
            let base = self.value()?;
            if self.tokens.eat(",") {
                let corner = self.operand()?.registers();
                return self.tokens.expect("]").map(|()| Operand::Tensor(base, corner));
            }
            let offset = if self.tokens.eat("+") { self.tokens.number()? } else { 0 };
            return self.tokens.expect("]").map(|()| Operand::Memory(base, offset));
        }
        let is_braced = self.tokens.eat("{");
        let mut values = vec![self.value()?];
        while self.tokens.eat(if is_braced { "," } else { "|" }) {
            values.push(self.value()?);
        }
        if is_braced {
            self.tokens.expect("}")?;
        }
        Ok(if values.len() == 1 { Operand::Value(values[0]) } else { Operand::List(values) })
    }

    fn value(&mut self) -> Result<Register, String> {
        if self.tokens.peek().starts_with(|first: char| first.is_ascii_digit() || first == '-') {
            return self.tokens.number().map(|value| self.constant(value));
        }
        let name = self.tokens.next()?;
        let family = name.trim_end_matches(|last: char| last.is_ascii_digit());
        for scope in self.names.scopes.clone().into_iter().rev() {
            if let Some(&register) = self.names.registers.get(&(scope, name)) {
                return Ok(register);
            }
            if self
                .names
                .families
                .get(&(scope, family))
                .zip(name[family.len()..].parse().ok())
                .is_some_and(|(&count, index): (_, u64)| index < count)
            {
                let register = self.register(u64::MAX);
                self.names.registers.insert((scope, name), register);
                return Ok(register);
            }
        }
        if let Some(Variable { align, size, .. }) = self.shared.iter().find(|variable| variable.name == name).copied() {
            let offset = self.kernel.static_shared.next_multiple_of(align);
            let register = self.register(offset as u64);
            match size {
                Some(size) => self.kernel.static_shared = offset + size,
                None => self.names.dynamic.push((register, align)),
            }
            self.names.registers.insert((0, name), register);
            return Ok(register);
        }
        let special = name.split_once('.').and_then(|(group, axis)| {
            Some(
                3 * SPECIAL.iter().position(|&special| special == group)?
                    + ["x", "y", "z"].iter().position(|&each| each == axis)?,
            )
        });
        special.or_else(|| (name == "_").then(|| self.register(0))).ok_or_else(|| format!("unknown name `{name}`"))
    }

    fn register(&mut self, initial: u64) -> Register {
        self.kernel.registers.push(initial);
        self.kernel.registers.len() - 1
    }

    fn constant(&mut self, value: u64) -> Register {
        let register = self.names.constants.get(&value).copied().unwrap_or_else(|| self.register(value));
        self.names.constants.insert(value, register);
        register
    }
}
