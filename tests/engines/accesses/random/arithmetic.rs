//! Instructions that only change registers.

use super::source::{Bounds, RAX, RBX, RCX, RDX, RSP, Register, Source, emit};

/// A register is *small* if its bounds lie this near to zero.
pub const SMALL: i64 = 512;

/// Instructions after which nothing is known of `A`, or of `B`. Those are any two registers, at the same width.
const UNBOUNDED: &[&str] = &[
    "xor A, B",
    "or A, B",
    "and A, B",
    "adc A, B",
    "sbb A, A",
    "xor A, -77",
    "or A, 64",
    "and A, -16",
    "shr A, 3",
    "sar A, 5",
    "sar A, 1",
    "shl A, 33",
    "shr A, 0",
    "shl A, 32",
    "shr A, 65",
    "rol A, 7",
    "ror A, cl",
    "shl A, cl",
    "sar A, cl",
    "shr A, cl",
    "xadd A, B",
    "xchg A, B",
    "sub A, A",
    "test A, B",
    "cmp A, B",
];
/// The same, for those that have no 8-bit form.
const UNBOUNDED_WIDE: &[&str] = &[
    "cmovs A, B",
    "cmovnc A, B",
    "shld A, B, 9",
    "bts A, B",
    "btr A, 5",
    "imul A, B, -30001",
    "add A, 0x7fff",
];

/// The bounds of a function that is linear in each argument, whose extremes therefore lie at theirs.
fn bounds_of(function: impl Fn(i128, i128) -> i128, a: Option<Bounds>, b: Option<Bounds>) -> Option<Bounds> {
    let (a, b) = (a?, b?);
    let corners = [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)].map(|(a, b)| function(a.into(), b.into()));
    Some((corners.into_iter().min()?.try_into().ok()?, corners.into_iter().max()?.try_into().ok()?))
}

impl Source {
    pub fn arithmetic(&mut self) {
        match self.random.u32(..10) {
            0..6 => self.bounded_arithmetic(),
            6..8 => self.unbounded_arithmetic(),
            8 => self.change_of_width(),
            _ => {
                let register = self.register();
                self.make_small(register);
            }
        }
    }

    /// Makes two registers known to `soft`, does arithmetic on them, and shows the results. Among other statements, few
    /// results are used before something that it does not follow has changed them.
    pub fn chain_of_arithmetic(&mut self) {
        let first = self.register();
        let pair = [first, self.register_besides(&[first])];
        let usual = std::mem::replace(&mut self.favourites, pair.to_vec());
        for register in pair {
            match self.random.u32(..4) {
                0 => emit!(self, "movabs {register}, {}", self.random.i64(..)),
                _ => emit!(self, "mov {register}, [rip + arena + {}]", self.random.u16(..20_000)),
            }
        }
        self.forget(&pair);
        let show = format!("prefetcht0 [{} + 2 * {}]", pair[0], pair[1]);
        emit!(self, "{show}");
        (0..self.random.u32(1..4)).for_each(|_| self.arithmetic());
        emit!(self, "{show}");
        self.favourites = usual;
    }

    fn bounded_arithmetic(&mut self) {
        let (target, other) = (self.register(), if self.one_in(12) { RSP } else { self.register() });
        let bits = self.choose(&[64, 64, 64, 64, 32, 32, 32, 16, 8]);
        let (a, b) = (target.low(bits), other.low(bits));
        let (number, count) = (self.random.i128(-128..128), self.random.u32(..4));
        let (old, of_other) = (self.bounds_of(target), self.bounds_of(other));
        let unary = |function: &dyn Fn(i128) -> i128| bounds_of(|a, _| function(a), old, old);
        let address_bits = self.choose(&[64, 64, 32]);
        let (base, index) = (other.low(address_bits), target.low(address_bits));
        let (line, bounds) = match self.random.u32(..if bits == 8 { 11 } else { 15 }) {
            0 => (format!("mov {a}, {b}"), of_other),
            1 => (format!("mov {a}, {number}"), Some((number as i64, number as i64))),
            2 => (format!("add {a}, {b}"), bounds_of(|a, b| a + b, old, of_other)),
            3 => (format!("sub {a}, {b}"), bounds_of(|a, b| a - b, old, of_other)),
            4 => (format!("add {a}, {number}"), unary(&|a| a + number)),
            5 => (format!("sub {a}, {number}"), unary(&|a| a - number)),
            6 => (format!("inc {a}"), unary(&|a| a + 1)),
            7 => (format!("dec {a}"), unary(&|a| a - 1)),
            8 => (format!("neg {a}"), unary(&|a| -a)),
            9 => (format!("not {a}"), unary(&|a| !a)),
            10 => (format!("shl {a}, {count}"), unary(&|a| a << count)),
            11 => (format!("imul {a}, {b}"), bounds_of(|a, b| a * b, old, of_other)),
            12 => (
                format!("imul {a}, {b}, {}", number / 16),
                bounds_of(|b, _| b * (number / 16), of_other, of_other),
            ),
            13 => (
                format!("lea {a}, [{base} + {} * {index} + {number}]", 1 << count),
                bounds_of(|a, b| b + (a << count) + number, old, of_other).filter(|_| address_bits == 64),
            ),
            _ => (
                format!("lea {a}, [{base} + {number}]"),
                bounds_of(|b, _| b + number, of_other, of_other).filter(|_| address_bits == 64),
            ),
        };
        emit!(self, "{line}");
        let bounds = match bits {
            64 => bounds,
            32 => bounds.filter(|&(least, greatest)| least >= 0 && greatest <= u32::MAX.into()),
            // The rest of the register stays.
            _ => old.map(|(least, greatest)| (least >> bits << bits, greatest | ((1 << bits) - 1))),
        };
        self.set_bounds(target, bounds);
    }

    fn unbounded_arithmetic(&mut self) {
        let (a, b, bits) = (self.register(), self.register(), self.choose(&[64, 64, 32, 32, 16, 8]));
        let patterns = if bits > 8 && self.one_in(4) { UNBOUNDED_WIDE } else { UNBOUNDED };
        let pattern = self.choose(patterns);
        emit!(self, "{}", pattern.replace('A', &a.low(bits)).replace('B', &b.low(bits)));
        self.forget(&[a, b]);
    }

    fn change_of_width(&mut self) {
        let (a, b, wide) = (self.register(), self.register(), self.choose(&[64, 32]));
        let (extend, narrow) = (self.choose(&["movzx", "movsx"]), self.choose(&[8, 16]));
        let number = self.random.i64(..);
        match self.random.u32(..9) {
            0 | 1 => emit!(self, "{extend} {}, {}", a.low(wide), b.low(narrow)),
            2 => emit!(self, "{extend} {}, {}", a.low(16), b.low(8)),
            3 => emit!(self, "movsxd {a}, {}", b.low(32)),
            4 => emit!(self, "movabs {a}, {number}"),
            5 => emit!(self, "{} {a}, {}", self.choose(&["mov", "add", "and", "xor"]), number as i32),
            6 => emit!(self, "mov {}, {}", a.low(32), number as i32),
            7 => emit!(self, "bswap {}", a.low(wide)),
            _ => {
                let implicit = [
                    "cdqe",
                    "cwde",
                    "cbw",
                    "cqo",
                    "cdq",
                    "mul rcx",
                    "lahf",
                    "mov ah, cl",
                    "mov dl, bh",
                    "add ch, 5",
                    "movzx ecx, ah",
                    "movsx ebx, dh",
                    "xor ch, ch",
                    "xchg al, ah",
                    "cmpxchg ecx, ebx",
                ];
                emit!(self, "{}", self.choose(&implicit));
                self.forget(&[RAX, RCX, RDX, RBX]);
            }
        }
        self.forget(&[a]);
    }

    /// Makes a register small, unless it is. Most ways leave something of its value.
    pub fn make_small(&mut self, register: Register) {
        if self.bounds_of(register).is_some_and(|(least, greatest)| -SMALL <= least && greatest <= SMALL) {
            return;
        }
        let (other, half) = (self.register(), register.low(32));
        let (line, bounds) = match self.random.u32(..11) {
            0 => (format!("and {register}, 0x1ff"), (0, 0x1ff)),
            1 => (format!("and {half}, 0x3c"), (0, 0x3c)),
            2 => (format!("movzx {half}, {}", other.low(8)), (0, 255)),
            3 => (format!("movsx {register}, {}", other.low(8)), (-128, 127)),
            4 => (format!("shr {register}, 57"), (0, 127)),
            5 => (format!("shr {half}, 26"), (0, 63)),
            6 => (format!("sar {register}, 58"), (-32, 31)),
            7 => (format!("sar {half}, 25; movsxd {register}, {half}"), (-64, 63)),
            8 => (format!("xor {half}, {half}"), (0, 0)),
            9 => (format!("movzx {half}, byte ptr [rip + arena + {}]", self.random.u16(..20_000)), (0, 255)),
            _ => (format!("movsx {register}, byte ptr [rsp + {}]", self.random.u8(..64)), (-128, 127)),
        };
        emit!(self, "{line}");
        self.set_bounds(register, Some(bounds));
    }

    /// Gives a register a value a little above or below `address`.
    pub fn point_at(&mut self, register: Register, address: i64) {
        self.make_small(register);
        match (i32::try_from(address).is_ok(), self.one_in(2)) {
            (true, true) => emit!(self, "add {register}, {address}"),
            (true, false) => emit!(self, "lea {register}, [{register} + {address}]"),
            (false, _) => emit!(self, "add {register}, [rip + 1f]; .data; 1: .quad {address}; .text"),
        }
        let bounds = self.bounds_of(register).map(|(least, greatest)| (least + address, greatest + address));
        self.set_bounds(register, bounds);
    }
}
