//! The records that the kernel writes for the events of `events.rs`. `linux/perf_event.h` defines them.

use ptrec_raw::{Abi, Address, Tid};

use crate::linux::Region;
use crate::pt::clock::Nanos;

// Bits of `enum perf_event_x86_regs`. A sample holds the registers in this order.
const CX: u64 = 1 << 2;
const DX_SI_DI: u64 = 0b111 << 3;
const IP: u64 = 1 << 8;
const R8_R9_R10: u64 = 0b111 << 16;
pub const ENTRY_REGISTERS: u64 = CX | IP;
pub const EXIT_REGISTERS: u64 = CX | DX_SI_DI | IP | R8_R9_R10;

#[derive(Debug, PartialEq, Eq)]
pub struct PerfRecord<'a> {
    pub time: Nanos,
    pub cpu: u32,
    pub body: Body<'a>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Body<'a> {
    Lost,
    Name {
        tid: Tid,
        name: &'a [u8],
    },
    Exec,
    Fork(Tid),
    Mapping(Region),
    /// The driver stopped the PT unit, which had written up to `end`.
    Packets {
        end: u64,
        flags: AuxFlags,
    },
    SwitchIn,
    SwitchOut {
        preempted: bool,
    },
    SyscallEntry(SyscallSample),
    SyscallExit {
        call: SyscallSample,
        result: i64,
    },
    /// The kernel made code, such as a BPF program.
    KernelSymbol {
        address: Address,
        length: u64,
        name: &'a [u8],
    },
    TextPoke {
        address: Address,
        bytes: &'a [u8],
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuxFlags {
    /// Packets were lost after these.
    pub truncated: bool,
    /// The CPU did not trace all the time, because VMX was on.
    pub partial: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyscallSample {
    pub abi: Abi,
    pub number: i64,
    pub arguments: [u64; 6],
    pub next: Address,
}

impl<'a> PerfRecord<'a> {
    /// The records in bytes taken from a ring, without those that are of no use to us.
    pub fn all_in(bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut ring = Fields(bytes);
        let framed = std::iter::from_fn(move || {
            let (kind, misc, size) = (ring.u32()?, ring.u16()?, ring.u16()?);
            Some((kind, misc, ring.bytes(usize::from(size).checked_sub(8)?)?))
        });
        framed.filter_map(|(kind, misc, content)| Self::parse(kind, misc, content))
    }

    fn parse(kind: u32, misc: u16, content: &'a [u8]) -> Option<Self> {
        const SAMPLE: u32 = 9;
        // A sample begins with the time and CPU, and any other record ends with them.
        let (stamp, body) = match kind {
            SAMPLE => content.split_first_chunk::<16>()?,
            _ => content.split_last_chunk::<16>().map(|(body, stamp)| (stamp, body))?,
        };
        let (mut stamp, mut fields, flag) = (Fields(stamp), Fields(body), |bit: u32| misc >> bit & 1 == 1);
        let body = match kind {
            2 => Body::Lost,
            3 if flag(13) => Body::Exec,
            3 => Body::Name { tid: Tid(fields.skip(4)?.u32()? as i32), name: fields.text() },
            7 => Body::Fork(Tid(fields.skip(8)?.u32()? as i32)),
            SAMPLE => syscall(fields)?,
            10 => Body::Mapping(mapping(fields)?),
            11 => {
                let (end, flags) = (fields.u64()? + fields.u64()?, fields.u64()?);
                Body::Packets { end, flags: AuxFlags { truncated: flags & 1 != 0, partial: flags & 4 != 0 } }
            }
            14 if flag(13) => Body::SwitchOut { preempted: flag(14) },
            14 => Body::SwitchIn,
            17 => {
                let (address, length) = (Address(fields.u64()?), fields.u32()?.into());
                let is_removal = fields.skip(2)?.u16()? & 1 == 1;
                (!is_removal).then(|| Body::KernelSymbol { address, length, name: fields.text() })?
            }
            20 => {
                let (address, old, new) = (Address(fields.u64()?), fields.u16()?, fields.u16()?);
                Body::TextPoke { address, bytes: fields.skip(old.into())?.bytes(new.into())? }
            }
            _ => return None,
        };
        Some(Self { time: Nanos(stamp.u64()?), cpu: stamp.u32()?, body })
    }
}

fn mapping(mut fields: Fields) -> Option<Region> {
    let (start, length, offset) = (Address(fields.skip(8)?.u64()?), fields.u64()?, fields.u64()?);
    let inode = fields.skip(8)?.u64()?;
    let (protection, flags) = (fields.skip(8)?.u32()? as i32, fields.u32()? as i32);
    let path = fields.text();
    Some(Region {
        range: start..start.plus(length),
        readable: protection & libc::PROT_READ != 0,
        writable: protection & libc::PROT_WRITE != 0,
        executable: protection & libc::PROT_EXEC != 0,
        shared: flags & libc::MAP_SHARED != 0,
        offset,
        inode,
        // Two slashes begin "//anon" and other words that are no paths.
        path: if path.starts_with(b"//") { Vec::new() } else { path.to_vec() },
    })
}

fn syscall(mut fields: Fields) -> Option<Body> {
    let payload_length = fields.u32()? as usize;
    let mut payload = Fields(fields.bytes(payload_length)?);
    // Every tracepoint's payload begins with 8 bytes of its own.
    let number = payload.skip(8)?.u64()? as i64;
    // `syscall` leaves its return address in RCX, and `int 0x80` does not.
    let abi = |cx, ip| if cx == ip { Abi::X86_64 } else { Abi::I386 };
    fields.skip(8)?;
    Some(match payload.words() {
        Some(arguments) => {
            let [cx, ip] = fields.words()?;
            Body::SyscallEntry(SyscallSample { abi: abi(cx, ip), number, arguments, next: Address(ip) })
        }
        None => {
            let [cx, dx, si, di, ip, r8, r9, r10] = fields.words()?;
            let call = SyscallSample {
                abi: abi(cx, ip),
                number,
                arguments: [di, si, dx, r10, r8, r9],
                next: Address(ip),
            };
            Body::SyscallExit { call, result: payload.u64()? as i64 }
        }
    })
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn skip(&mut self, length: usize) -> Option<&mut Self> {
        self.bytes(length).map(|_| self)
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_le_bytes(*self.bytes(2)?.first_chunk()?))
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.bytes(4)?.first_chunk()?))
    }

    fn u64(&mut self) -> Option<u64> {
        self.words().map(|[word]| word)
    }

    fn words<const N: usize>(&mut self) -> Option<[u64; N]> {
        Some(self.bytes(8 * N)?.as_chunks().0.first_chunk()?.map(u64::from_le_bytes))
    }

    fn text(&self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}
