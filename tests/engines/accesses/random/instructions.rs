//! Instructions with memory operands.
//!
//! In the patterns, `@` is a memory operand, `%` a general register that may be written, `#` the size of both, `U`, `V` and
//! `W` are the numbers of three different vector registers, and `K` is a mask register.

use super::operands::Index;
use super::source::{
    ARENA_BYTES, FS_BASE, HIGH_ARENA, LOW_ARENA, RAX, RBX, RCX, RDI, RDX, RSI, Source, emit,
};
use crate::accesses::{has_avx2, has_avx512};

const INTEGER: &[&str] = &[
    "mov %, @",
    "mov %, @",
    "mov %, @",
    "mov @, %",
    "mov @, %",
    "mov # @, 77",
    "add %, @",
    "sub %, @",
    "xor %, @",
    "and %, @",
    "add @, %",
    "adc @, %",
    "xor # @, 0x55",
    "cmp @, %",
    "test # @, 1",
    "inc # @",
    "neg # @",
    "rol # @, 3",
    "xadd @, %",
];
/// These have no 8-bit form.
const INTEGER_WIDE: &[&str] = &[
    "movzx %, byte ptr @",
    "movsx %, byte ptr @",
    "cmovc %, @",
    "cmovns %, @",
    "imul %, @",
    "imul %, @, 3",
    "bts # @, 77",
];
const ALIGNED: &[&str] =
    &["xchg @, %", "lock xadd @, %", "lock inc # @", "movaps xmmU, @", "movntdq @, xmmU", "paddb xmmU, @"];
const BASELINE: &[&str] = &[
    "movups xmmU, @",
    "movdqu @, xmmU",
    "movq xmmU, @",
    "movhps @, xmmU",
    "pinsrw xmmU, @, 3",
    "setc @",
    "clflush @",
    "prefetcht0 @",
    "nop dword ptr @",
    "fild word ptr @; fstp st",
    "push @; pop qword ptr [rsp - 8]",
    "push rsp; pop @",
];
const AVX2: &[&str] = &[
    "vmovdqu ymmU, @",
    "vmovdqu @, ymmU",
    "vpxor ymmU, ymmV, @",
    "vpbroadcastw ymmU, @",
    "vbroadcasti128 ymmU, @",
    "vmaskmovps ymmU, ymmV, @",
    "vmaskmovpd xmmU, xmmU, @",
    "vpmaskmovd @, xmmU, xmmV",
    "vpmaskmovq @, ymmU, ymmV",
    "vpmaskmovd ymmU, ymmU, @",
];
const AVX512: &[&str] = &[
    "vmovdqu64 zmmU, @",
    "vmovdqu8 zmmU{K}, @",
    "vmovdqu8 @{K}, zmmU",
    "vmovdqu16 @{K}, ymmU",
    "vmovups xmmU{K}{z}, @",
    "vpaddd zmmU{K}, zmmV, @",
    "vpaddq zmmU{K}, zmmV, @{1to8}",
    "vpcmpb K{K}, zmmU, @, 1",
    "vpermd zmmU{K}, zmmV, @",
    "vpcompressd @{K}, zmmU",
    "vpexpandq ymmU{K}, @",
    "vpmovzxbd zmmU{K}, @",
    "vpmovdb @{K}, zmmU",
    "vmovss @{K}, xmmU",
    "vpbroadcastd ymmU{K}, @",
    "vbroadcasti32x4 zmmU{K}, @",
    "kmovq K, @",
    "kmovb K, @",
    "kmovq K, @",
    "kmovw @, K",
];

/// The instruction that loads the indexes into `V`, their register's width, and the one that uses them.
type Gather = (&'static str, &'static str, &'static str);
const AVX2_GATHERS: &[Gather] = &[
    ("vpmovsxbd", "y", "vpgatherdd ymmU, @, ymmW"),
    ("vpmovsxbd", "x", "vgatherdpd ymmU, @, ymmW"),
    ("vpmovsxbd", "x", "vpgatherdq xmmU, @, xmmW"),
    ("vpmovsxbq", "y", "vgatherqps xmmU, @, xmmW"),
    ("vpmovsxbq", "x", "vpgatherqq xmmU, @, xmmW"),
];
const AVX512_GATHERS: &[Gather] = &[
    ("vpmovsxbd", "z", "vpgatherdd zmmU{K}, @"),
    ("vpmovsxbd", "y", "vpgatherdq zmmU{K}, @"),
    ("vpmovsxbq", "z", "vgatherqps ymmU{K}, @"),
    ("vpmovsxbd", "z", "vpscatterdd @{K}, zmmU"),
    ("vpmovsxbq", "y", "vscatterqpd @{K}, ymmU"),
    ("vpmovsxbq", "x", "vpscatterqd @{K}, xmmU"),
];

impl Source {
    pub fn access(&mut self) {
        match self.random.u32(..40) {
            0..14 => self.one_of(INTEGER, &[8, 16, 32, 64, 64], 16),
            14..17 => self.one_of(INTEGER_WIDE, &[16, 32, 64], 16),
            17..20 => self.one_of(BASELINE, &[64], 16),
            20 => {
                let (pattern, operand, bits) =
                    (self.choose(ALIGNED), self.aligned_operand(), self.choose(&[8, 32, 64]));
                let vectors = self.vectors(16);
                self.fill_in(&pattern.replace('@', &operand.to_string()), bits, vectors);
            }
            21 | 22 => self.string(),
            23..25 => self.with_implicit_registers(),
            25 | 26 if has_avx2() => self.one_of(AVX2, &[64], 16),
            27 if has_avx2() => self.gather(AVX2_GATHERS, 16),
            28..31 if has_avx512() => self.one_of(AVX512, &[64], 32),
            31 if has_avx512() => self.gather(AVX512_GATHERS, 32),
            _ => emit!(self, "prefetch{} {}", self.choose(&["t0", "t1", "t2", "nta"]), self.wild_operand()),
        }
    }

    fn vectors(&mut self, count: u32) -> [u32; 3] {
        let mut all = Vec::from_iter(0..count);
        self.random.shuffle(&mut all);
        [all[0], all[1], all[2]]
    }

    fn one_of(&mut self, patterns: &[&str], widths: &[u32], vector_registers: u32) {
        let (pattern, bits) = (self.choose(patterns), self.choose(widths));
        let (operand, vectors) = (self.operand(Index::Any), self.vectors(vector_registers));
        self.fill_in(&pattern.replace('@', &operand.to_string()), bits, vectors);
    }

    fn fill_in(&mut self, pattern: &str, bits: u32, vectors: [u32; 3]) {
        let register = self.register();
        let size = ["byte", "word", "dword", "qword"][(bits / 8).ilog2() as usize];
        let mut line = pattern.replace('%', &register.low(bits)).replace('#', &format!("{size} ptr"));
        for (letter, number) in ['U', 'V', 'W'].into_iter().zip(vectors) {
            line = line.replace(letter, &number.to_string());
        }
        emit!(self, "{}", line.replace('K', &format!("k{}", self.random.u32(1..8))));
        if pattern.contains('%') {
            self.forget(&[register]);
        }
    }

    fn gather(&mut self, gathers: &[Gather], vector_registers: u32) {
        let ((load, width, pattern), vectors) = (self.choose(gathers), self.vectors(vector_registers));
        let [indexes, mask] = [(); 2].map(|()| format!("[rip + arena + {}]", self.random.u16(..20_000)));
        let load_mask =
            if pattern.contains('K') { format!("kmovw K, {mask}") } else { format!("vmovdqu ymmW, {mask}") };
        let operand = self.operand(Index::Vector(width, vectors[1]));
        let gather = pattern.replace('@', &operand.to_string());
        self.fill_in(&format!("{load} {width}mmV, {indexes}; {load_mask}; {gather}"), 64, vectors);
    }

    fn string(&mut self) {
        let (prefix, segment_base) =
            self.choose(&[("", 0), ("", 0), ("", 0), ("addr32 ", 0), ("fs ", FS_BASE)]);
        let arena = if prefix.is_empty() { self.choose(&[LOW_ARENA, HIGH_ARENA]) } else { LOW_ARENA };
        self.point_at(RSI, arena + ARENA_BYTES / 4 - segment_base);
        self.point_at(RDI, arena + ARENA_BYTES / 2);
        let (name, size) =
            (self.choose(&["movs", "lods", "cmps", "stos", "scas"]), self.choose(&["b", "w", "d", "q"]));
        let repeat = self.choose(if matches!(name, "cmps" | "scas") {
            &["", "repe", "repne"]
        } else {
            &["", "rep", "rep"]
        });
        let repeat = if prefix == "addr32 " && self.never_stops { "" } else { repeat };
        if !repeat.is_empty() {
            emit!(self, "{} ecx, {}", self.choose(&["and", "and", "mov"]), self.choose(&[0, 1, 3, 7, 31]));
        }
        let (before, after) = if self.one_in(3) { ("std; ", "; cld") } else { ("", "") };
        emit!(self, "{before}{repeat} {prefix}{name}{size}{after}");
        // These show where it has left its registers.
        emit!(self, "prefetcht0 [rsi + 2 * rcx]; prefetcht0 [rdi]");
        self.forget(&[RAX, RCX, RSI, RDI]);
    }

    fn with_implicit_registers(&mut self) {
        let (address, bits) = (HIGH_ARENA + self.random.i64(0..ARENA_BYTES / 2), self.choose(&[16, 32, 64]));
        match self.random.u32(..9) {
            0 => {
                self.point_into_arena(RBX);
                emit!(self, "xlatb");
            }
            1 | 2 => {
                let operand = self.operand(Index::Any);
                let bit = self.register_besides(&operand.registers);
                self.make_small(bit);
                emit!(self, "{} {operand}, {}", self.choose(&["bt", "bts", "btr", "btc"]), bit.low(bits));
            }
            3 => emit!(self, "movabs {0}, [{address}]; movabs [{address} + 9], {0}", RAX.low(bits)),
            4 => self.one_of(&["cmpxchg @, %", "mul # @"], &[8, 32, 64], 16),
            5 => emit!(self, "{} {}", self.choose(&["cmpxchg8b", "lock cmpxchg16b"]), self.aligned_operand()),
            6 => {
                self.point_into_arena(RDI);
                let patterns =
                    ["movdqu xmmV, [rdi]; maskmovdqu xmmU, xmmV", "movq mm2, [rdi]; maskmovq mm2, mm2; emms"];
                let (pattern, vectors) = (self.choose(&patterns), self.vectors(16));
                self.fill_in(pattern, 64, vectors);
            }
            _ => {
                // The state has addresses of code, which are not the same under both engines. So it stays out of the arenas.
                let pair = if has_avx2() && !self.never_stops { self.choose(&["x", "fx"]) } else { "fx" };
                let area = self.register_besides(&[RAX, RDX]);
                emit!(self, "lea {area}, [rip + saved_state]; mov eax, 7; xor edx, edx");
                emit!(self, "{pair}save64 [{area}]; {pair}rstor64 [{area}]");
                self.forget(&[area]);
            }
        }
        self.forget(&[RAX, RDX]);
    }
}
