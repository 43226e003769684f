//! A random path through random code, and the packets for it.

use fastrand::Rng;

use crate::encoder::{Encoder, FUP, TIP, TIP_PGD, TIP_PGE};
use crate::graph::{Graph, Kind};

const RETURN_STACK_DEPTH: usize = 64;

pub struct Execution {
    pub graph: Graph,
    pub encoder: Encoder,
    /// The addresses that the packets prove to have run.
    pub path: Vec<u64>,
    pub overflows: u64,
    random: Rng,
    /// The next instruction.
    at: usize,
    /// How much of the path the packets so far prove.
    proven: usize,
    /// The calls whose returns may be compressed.
    returns: Vec<usize>,
    /// Where user code goes on after the kernel's.
    resumes: usize,
}

impl Execution {
    pub fn new(seed: u64, region_length: usize, steps: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let (graph, encoder) = (Graph::new(&mut random, region_length), Encoder::new(random.u64(..)));
        let rarity = [30, 300, 3000][random.usize(..3)];
        let mut this = Self {
            graph,
            encoder,
            path: Vec::new(),
            overflows: 0,
            random,
            at: 0,
            proven: 0,
            returns: Vec::new(),
            resumes: 0,
        };
        this.encoder.synchronize(None);
        this.go(TIP_PGE, 0);
        for _ in 0..steps {
            if this.random.u32(..rarity) == 0 {
                this.disturb();
            }
            this.step();
        }
        this.encoder.packet(FUP, Some(this.address(this.at)));
        this.encoder.packet(TIP_PGD, None);
        this
    }

    fn address(&self, at: usize) -> u64 {
        self.graph.instructions[at].0
    }

    fn in_kernel(&self) -> bool {
        self.at >= self.graph.kernel
    }

    fn anywhere(&mut self, in_kernel: bool) -> usize {
        let Graph { kernel, instructions, .. } = &self.graph;
        self.random.usize(if in_kernel { *kernel..instructions.len() } else { 0..*kernel })
    }

    fn go(&mut self, packet: u8, to: usize) {
        self.encoder.packet(packet, Some(self.address(to)));
        (self.at, self.proven) = (to, self.path.len());
    }

    fn branch(&mut self, taken: bool, to: usize) {
        self.encoder.outcome(taken);
        (self.at, self.proven) = (to, self.path.len());
    }

    fn step(&mut self) {
        let ((address, kind), next) = (self.graph.instructions[self.at], self.at + 1);
        self.path.push(address);
        if matches!(kind, Kind::Call(_) | Kind::IndirectCall) && kind != Kind::Call(next) {
            self.returns.push(next);
            self.returns.drain(..self.returns.len().saturating_sub(RETURN_STACK_DEPTH));
        }
        let elsewhere = self.anywhere(self.in_kernel());
        match kind {
            Kind::Plain(_) => self.at = next,
            Kind::Jump(to) | Kind::Call(to) => self.at = to,
            Kind::Conditional(to) if self.random.bool() => self.branch(true, to),
            Kind::Conditional(_) => self.branch(false, next),
            Kind::IndirectJump | Kind::IndirectCall => {
                self.encoder.deferrable_target(self.address(elsewhere));
                (self.at, self.proven) = (elsewhere, self.path.len());
            }
            Kind::Return => match self.returns.pop() {
                Some(to) if (to >= self.graph.kernel) == self.in_kernel() && self.random.u8(..16) > 0 => {
                    self.branch(true, to)
                }
                _ => {
                    self.returns.clear();
                    self.go(TIP, elsewhere);
                }
            },
            Kind::Syscall => self.enter_kernel(next),
            Kind::InterruptReturn => self.go(TIP, self.resumes),
        }
    }

    /// The kernel is traced on some visits and not on others.
    fn enter_kernel(&mut self, resumes: usize) {
        self.resumes = resumes;
        if self.random.bool() {
            let handler = self.anywhere(true);
            return self.go(TIP, handler);
        }
        self.encoder.packet(TIP_PGD, None);
        if self.random.u8(..8) == 0 {
            self.encoder.synchronize(None);
            self.returns.clear();
        }
        self.go(TIP_PGE, resumes);
    }

    /// A PSB, an interrupt or an overflow.
    fn disturb(&mut self) {
        let here = Some(self.address(self.at));
        // A packet names an address and not a turn, so this must be the first visit since the last packet. It is,
        // because every cycle needs a packet.
        match self.random.u8(..8) {
            0..3 => {
                self.encoder.synchronize(here);
                self.returns.clear();
                self.proven = self.path.len();
            }
            3..7 if !self.in_kernel() => {
                self.encoder.packet(FUP, here);
                self.enter_kernel(self.at);
            }
            7 if self.proven > 0 => {
                self.path.truncate(self.proven);
                self.returns.clear();
                self.encoder.overflow();
                self.overflows += 1;
                let (packet, to) = ([FUP, TIP_PGE][self.random.usize(..2)], self.anywhere(false));
                self.go(packet, to);
            }
            _ => {}
        }
    }
}
