//! The records of Linux's perf interface, as they lie in a ring or a `perf.data` file. `linux/perf_event.h` defines them.
#![allow(missing_docs, reason = "the kernel's header documents the fields")]

use crate::{Address, Pid, Tid};

// Bits of `sample_type`.
const IP: u64 = 1 << 0;
const TID: u64 = 1 << 1;
const TIME: u64 = 1 << 2;
const ADDRESS: u64 = 1 << 3;
const READ: u64 = 1 << 4;
const CALL_CHAIN: u64 = 1 << 5;
const ID: u64 = 1 << 6;
const CPU: u64 = 1 << 7;
const PERIOD: u64 = 1 << 8;
const STREAM_ID: u64 = 1 << 9;
const RAW: u64 = 1 << 10;
const BRANCH_STACK: u64 = 1 << 11;
const USER_REGISTERS: u64 = 1 << 12;
const USER_STACK: u64 = 1 << 13;
const WEIGHT_SOURCE_AND_TRANSACTION: u64 = 1 << 14 | 1 << 15 | 1 << 17 | 1 << 24;
const IDENTIFIER: u64 = 1 << 16;
const INTERRUPT_REGISTERS: u64 = 1 << 18;
const PAGES_AND_CGROUP: u64 = 1 << 19 | 1 << 21 | 1 << 22 | 1 << 23;
const AUX: u64 = 1 << 20;

const SAMPLE: u32 = 9;

/// A record that has not been parsed.
#[derive(Clone, Copy, Debug)]
pub struct Framed<'a> {
    pub kind: u32,
    pub misc: u16,
    pub content: &'a [u8],
}

impl Framed<'_> {
    /// Its event's id, if events have an identifier.
    pub fn identifier(&self) -> Option<u64> {
        let word = if self.kind == SAMPLE { self.content.first_chunk() } else { self.content.last_chunk() };
        word.copied().map(u64::from_le_bytes)
    }
}

/// The parts of an event's attributes that shape its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub sample_type: u64,
    /// `sample_id_all`.
    pub stamps_all: bool,
    pub read_format: u64,
    pub branch_sample_type: u64,
    pub user_registers: u64,
    pub interrupt_registers: u64,
}

/// Who, when and where, as far as the layout has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub pid: Pid,
    pub tid: Tid,
    pub time: u64,
    pub cpu: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Body<'a> {
    Lost,
    Comm {
        pid: Pid,
        tid: Tid,
        name: &'a [u8],
        is_exec: bool,
    },
    Fork {
        pid: Pid,
        tid: Tid,
        parent: Pid,
        parent_thread: Tid,
    },
    Exit {
        pid: Pid,
        tid: Tid,
    },
    Mmap(Mapping<'a>),
    /// The driver stopped the PT unit, which had written up to `end`.
    Aux {
        end: u64,
        flags: AuxFlags,
    },
    /// PT started on the stamp's CPU, in this thread.
    ItraceStart {
        pid: Pid,
        tid: Tid,
    },
    SwitchIn,
    SwitchOut {
        preempted: bool,
    },
    Sample(Sample<'a>),
    /// The kernel made code, such as a BPF program.
    Ksymbol {
        address: Address,
        length: u64,
        name: &'a [u8],
    },
    TextPoke {
        address: Address,
        old: &'a [u8],
        new: &'a [u8],
    },
}

#[derive(Debug, PartialEq, Eq)]
pub struct Mapping<'a> {
    pub pid: Pid,
    pub tid: Tid,
    pub address: Address,
    pub length: u64,
    pub offset: u64,
    pub inode: u64,
    pub build_id: &'a [u8],
    pub protection: u32,
    pub is_shared: bool,
    pub is_user: bool,
    pub path: &'a [u8],
}

impl Mapping<'_> {
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const EXECUTE: u32 = 4;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuxFlags {
    /// Packets were lost after these.
    pub truncated: bool,
    /// The CPU did not trace all the time, because VMX was on.
    pub partial: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    pub call_chain: Fields<'a>,
    pub raw: &'a [u8],
    pub user_registers: Fields<'a>,
    pub user_stack: &'a [u8],
    pub packets: &'a [u8],
}

impl Layout {
    pub fn has_time(&self) -> bool {
        self.stamps_all && self.has(TIME)
    }

    pub fn has_cpu(&self) -> bool {
        self.has(CPU)
    }

    pub fn has_identifier(&self) -> bool {
        self.has(IDENTIFIER)
    }

    fn has(&self, bit: u64) -> bool {
        self.sample_type & bit != 0
    }

    fn bytes_of(&self, bits: u64) -> usize {
        8 * (self.sample_type & bits).count_ones() as usize
    }

    /// `None` for a record that is malformed or of no use to us.
    pub fn parse<'a>(&self, Framed { kind, misc, content }: Framed<'a>) -> Option<(Stamp, Body<'a>)> {
        let (mut fields, flag) = (Fields(content), |bit: u32| misc >> bit & 1 == 1);
        if kind == SAMPLE {
            let stamp = self.stamp(fields.skip(self.bytes_of(IDENTIFIER | IP))?, ADDRESS)?;
            return Some((stamp, Body::Sample(self.sample(fields)?)));
        }
        let trailer =
            content.len().checked_sub(self.bytes_of(TID | TIME | ID | STREAM_ID | CPU | IDENTIFIER));
        let stamp = if self.stamps_all {
            self.stamp(&mut Fields(&content[trailer?..]), 0)?
        } else {
            Stamp::default()
        };
        let body = match kind {
            1 | 10 => Body::Mmap(mapping(fields, kind == 10, misc)?),
            2 => Body::Lost,
            3 => {
                Body::Comm { pid: fields.pid()?, tid: fields.tid()?, name: fields.text(), is_exec: flag(13) }
            }
            4 => Body::Exit { pid: fields.pid()?, tid: fields.skip(4)?.tid()? },
            7 => Body::Fork {
                pid: fields.pid()?,
                parent: fields.pid()?,
                tid: fields.tid()?,
                parent_thread: fields.tid()?,
            },
            11 => {
                let (end, flags) = (fields.u64()?.checked_add(fields.u64()?)?, fields.u64()?);
                Body::Aux { end, flags: AuxFlags { truncated: flags & 1 != 0, partial: flags & 4 != 0 } }
            }
            12 => Body::ItraceStart { pid: fields.pid()?, tid: fields.tid()? },
            14 | 15 if flag(13) => Body::SwitchOut { preempted: flag(14) },
            14 | 15 => Body::SwitchIn,
            17 => {
                let (address, length) = (Address(fields.u64()?), fields.u32()?.into());
                let is_removal = fields.skip(2)?.u16()? & 1 == 1;
                (!is_removal).then(|| Body::Ksymbol { address, length, name: fields.text() })?
            }
            20 => {
                let (address, old, new) = (Address(fields.u64()?), fields.u16()?, fields.u16()?);
                Body::TextPoke { address, old: fields.bytes(old.into())?, new: fields.bytes(new.into())? }
            }
            _ => return None,
        };
        Some((stamp, body))
    }

    fn stamp(&self, fields: &mut Fields, also_skipped: u64) -> Option<Stamp> {
        let (pid, tid) = if self.has(TID) { (fields.pid()?, fields.tid()?) } else { Default::default() };
        let time = if self.has(TIME) { fields.u64()? } else { 0 };
        fields.skip(self.bytes_of(also_skipped | ID | STREAM_ID))?;
        Some(Stamp { pid, tid, time, cpu: if self.has(CPU) { fields.u64()? as u32 } else { 0 } })
    }

    fn sample<'a>(&self, mut fields: Fields<'a>) -> Option<Sample<'a>> {
        let mut sample = Sample::default();
        fields.skip(self.bytes_of(PERIOD))?;
        if self.has(READ) {
            let words = |bits: u64| u64::from((self.read_format & bits).count_ones());
            let values = if self.read_format & 8 != 0 { fields.u64()? } else { 1 };
            fields.items(words(0b11), 8)?;
            fields.items(values, 8 + 8 * words(0b1_0100))?;
        }
        if self.has(CALL_CHAIN) {
            sample.call_chain = Fields(fields.counted(8)?);
        }
        if self.has(RAW) {
            let length = fields.u32()?;
            sample.raw = fields.items(length.into(), 1)?;
        }
        if self.has(BRANCH_STACK) {
            let (branches, option) = (fields.u64()?, |bit: u32| self.branch_sample_type >> bit & 1);
            fields.items(option(17), 8)?;
            fields.items(branches, 24 + 8 * option(19))?;
        }
        if self.has(USER_REGISTERS) {
            sample.user_registers = Fields(fields.registers(self.user_registers)?);
        }
        if self.has(USER_STACK)
            && let stack @ [_, ..] = fields.counted(1)?
        {
            sample.user_stack = stack.get(..usize::try_from(fields.u64()?).ok()?)?;
        }
        fields.skip(self.bytes_of(WEIGHT_SOURCE_AND_TRANSACTION))?;
        if self.has(INTERRUPT_REGISTERS) {
            fields.registers(self.interrupt_registers)?;
        }
        if self.has(AUX) {
            sample.packets = fields.skip(self.bytes_of(PAGES_AND_CGROUP))?.counted(1)?;
        }
        Some(sample)
    }
}

fn mapping(mut fields: Fields, is_second_form: bool, misc: u16) -> Option<Mapping> {
    let (pid, tid, [address, length, offset]) = (fields.pid()?, fields.tid()?, fields.words()?);
    let (mut inode, mut build_id, mut is_shared) = (0, [].as_slice(), false);
    let mut protection = if misc >> 13 & 1 == 1 { Mapping::READ } else { Mapping::READ | Mapping::EXECUTE };
    if is_second_form {
        let identity = fields.bytes(24)?;
        if misc >> 14 & 1 == 1 {
            build_id = identity[4..].get(..identity[0].into())?;
        } else {
            inode = Fields(&identity[8..]).u64()?;
        }
        // Old versions of perf leave the protection out of the records that they make up.
        protection = Some(fields.u32()?).filter(|bits| *bits != 0).unwrap_or(protection);
        is_shared = fields.u32()? & 1 == 1;
    }
    let (address, is_user, path) = (Address(address), misc & 7 == 2, fields.text());
    Some(Mapping { pid, tid, address, length, offset, inode, build_id, protection, is_shared, is_user, path })
}

/// Bytes that are read from the front.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// The next record. If there is no whole one, nothing is taken.
    pub fn record(&mut self) -> Option<Framed<'a>> {
        let mut rest = *self;
        let (kind, misc, size) = (rest.u32()?, rest.u16()?, rest.u16()?);
        let content = rest.bytes(usize::from(size).checked_sub(8)?)?;
        *self = rest;
        Some(Framed { kind, misc, content })
    }

    pub fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub fn items(&mut self, count: u64, size: u64) -> Option<&'a [u8]> {
        self.bytes(count.checked_mul(size)?.try_into().ok()?)
    }

    /// A count, and then that many items.
    pub fn counted(&mut self, size: u64) -> Option<&'a [u8]> {
        let count = self.u64()?;
        self.items(count, size)
    }

    pub fn skip(&mut self, length: usize) -> Option<&mut Self> {
        self.bytes(length).map(|_| self)
    }

    pub fn u16(&mut self) -> Option<u16> {
        Some(u16::from_le_bytes(*self.bytes(2)?.first_chunk()?))
    }

    pub fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.bytes(4)?.first_chunk()?))
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.words().map(|[word]| word)
    }

    pub fn words<const N: usize>(&mut self) -> Option<[u64; N]> {
        Some(self.bytes(8 * N)?.as_chunks().0.first_chunk()?.map(u64::from_le_bytes))
    }

    pub fn pid(&mut self) -> Option<Pid> {
        Some(Pid(self.u32()?.cast_signed()))
    }

    pub fn tid(&mut self) -> Option<Tid> {
        Some(Tid(self.u32()?.cast_signed()))
    }

    /// All up to the first zero.
    pub fn text(&self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// A thread without user space has none.
    fn registers(&mut self, mask: u64) -> Option<&'a [u8]> {
        let count = if self.u64()? == 0 { 0 } else { mask.count_ones() };
        self.items(count.into(), 8)
    }
}
