//! A file of packets, with its code named on the command line as for libipt's `ptxed`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use object::{Object, ObjectSegment};
use ptrec_raw::{Address, CpuModel, Generation, Hardware, Pid, SpaceId, StreamOffset, StreamSlice, Tid};
use ptrec_trace::Info;

use super::capabilities::Capabilities;
use super::packet_source::PacketSource;
use super::stream::{PacketStream, SLICE_LENGTH, StreamOwner, StreamPart, StreamReader};
use super::task::Task;
use crate::memory::{CodeImage, Layer, LayerBytes, SpaceDraft};

/// A file of code, and where it was loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CodeFile {
    Raw {
        path: PathBuf,
        from: u64,
        to: Option<u64>,
        address: Address,
    },
    /// `base` is where its lowest segment was loaded.
    Elf {
        path: PathBuf,
        base: Option<Address>,
    },
}

impl CodeFile {
    /// `FILE[:FROM[-TO]]:ADDRESS`. A file's name may hold colons.
    pub fn parse_raw(text: OsString) -> Result<Self, String> {
        let (rest, address) = split_last(Path::new(&text)).ok_or("expected FILE[:FROM-TO]:ADDRESS")?;
        let with_range = split_last(rest).filter(|_| !rest.exists()).and_then(|(path, range)| {
            Some(match range.split_once('-') {
                Some((from, to)) => (path, parse_offset(from)?, Some(parse_offset(to)?)),
                None => (path, parse_offset(range)?, None),
            })
        });
        let (path, from, to) = with_range.unwrap_or((rest, 0, None));
        Ok(Self::Raw { path: path.into(), from, to, address: Address(ptrec_cli::parse_address(address)?) })
    }

    /// `FILE[:BASE]`.
    pub fn parse_elf(text: OsString) -> Result<Self, String> {
        let whole = Path::new(&text);
        Ok(match split_last(whole).filter(|_| !whole.exists()) {
            Some((path, base)) => {
                Self::Elf { path: path.into(), base: Some(Address(ptrec_cli::parse_address(base)?)) }
            }
            None => Self::Elf { path: text.into(), base: None },
        })
    }

    fn layers(&self) -> anyhow::Result<Vec<Layer>> {
        let (Self::Raw { path, .. } | Self::Elf { path, .. }) = self;
        let (image, mapped) = CodeImage::open(path)?;
        let content = (*mapped).as_ref();
        let layer = |address, offset, length| {
            let bytes =
                LayerBytes::File { image: image.clone(), offset, path: path.as_os_str().as_bytes().to_vec() };
            Layer::new(address, length, Generation(0), bytes)
        };
        match *self {
            Self::Raw { from, to, address, .. } => {
                let size = content.len() as u64;
                let to = to.unwrap_or(u64::MAX);
                ensure!(from < to.min(size), "that range holds none of its {size} bytes; check FROM-TO");
                Ok(vec![layer(address, from, to.min(size) - from)])
            }
            Self::Elf { base, .. } => {
                let elf =
                    object::File::parse(content).context("it is no ELF file; give plain bytes with --raw")?;
                let lowest = elf.segments().map(|segment| segment.address()).min().unwrap_or(0);
                let shift = base.map_or(0, |base| base.0.wrapping_sub(lowest));
                let loaded = elf.segments().map(|it| (Address(it.address()).plus(shift), it.file_range()));
                Ok(loaded.map(|(address, (offset, length))| layer(address, offset, length)).collect())
            }
        }
    }
}

/// A path, and the text after its last colon.
fn split_last(whole: &Path) -> Option<(&Path, &str)> {
    let bytes = whole.as_os_str().as_bytes();
    let colon = memchr::memrchr(b':', bytes)?;
    Some((OsStr::from_bytes(&bytes[..colon]).as_ref(), str::from_utf8(&bytes[colon + 1..]).ok()?))
}

fn parse_offset(text: &str) -> Option<u64> {
    let is_hex = text.trim().to_ascii_lowercase().starts_with("0x");
    if is_hex { ptrec_cli::parse_address(text) } else { ptrec_cli::parse_count(text) }.ok()
}

/// `FAMILY/MODEL[/STEPPING]`.
pub fn parse_cpu(text: &str) -> Result<CpuModel, String> {
    let parse = || {
        let numbers: Vec<u64> = text.split('/').map(parse_offset).collect::<Option<_>>()?;
        let (&[family, model], rest @ ([] | [_])) = numbers.split_first_chunk()? else { return None };
        let stepping = rest.first().copied().unwrap_or(0).try_into().ok()?;
        Some(CpuModel { family: family.try_into().ok()?, model: model.try_into().ok()?, stepping })
    };
    parse().ok_or_else(|| "expected FAMILY/MODEL/STEPPING, such as 6/85/4".to_owned())
}

pub fn open(path: &Path, code: &[CodeFile], cpu: Option<CpuModel>) -> anyhow::Result<PacketSource> {
    let named = |path: &Path| path.display().to_string();
    let metadata = fs::metadata(path).with_context(|| named(path))?;
    ensure!(!metadata.is_dir(), "{} is a folder; to convert a recording, leave out --pt", path.display());
    let file = path.to_owned();
    let open = move || parts(&file).with_context(|| named(&file));
    let info = Info::new("bare", Vec::new(), Vec::new());
    let mut source = PacketSource::new(info, Capabilities::of_bare_packets(cpu));
    source.streams.push(PacketStream::new(StreamOwner::Thread(Pid(0), Tid(0)), metadata.len(), open));
    source.tasks.push(Task::default());
    source.pt_setup = Some(Hardware { user: true, kernel: true, ..Hardware::default() });
    let mut user = SpaceDraft::default();
    let mut kernel = SpaceDraft::default();
    for file @ (CodeFile::Raw { path, .. } | CodeFile::Elf { path, .. }) in code {
        for layer in file.layers().with_context(|| named(path))? {
            let space = if layer.range.start.is_kernel() { &mut kernel } else { &mut user };
            space.layers.push(layer);
        }
    }
    source.memory.add(SpaceId(0), user);
    source.memory.add(SpaceId::KERNEL, kernel);
    Ok(source)
}

fn parts(path: &Path) -> anyhow::Result<StreamReader> {
    let mut file = File::open(path)?;
    let mut next = 0;
    Ok(Box::new(std::iter::from_fn(move || {
        let mut packets = Vec::new();
        let offset = StreamOffset(next);
        let stored_length = match file.by_ref().take(SLICE_LENGTH as u64).read_to_end(&mut packets) {
            Ok(0) => return None,
            Ok(length) => length as u64,
            Err(error) => return Some(Err(error.into())),
        };
        next += stored_length;
        Some(Ok(StreamPart {
            slice: Some(StreamSlice { offset, packets, events: Vec::new() }),
            stored_length,
        }))
    })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raw_files_are_named_as_for_ptxed() {
        let raw = |path: &str, from, to| {
            Ok(CodeFile::Raw { path: path.into(), from, to, address: Address(0x4000) })
        };
        assert_eq!(CodeFile::parse_raw("a.img:4000".into()), raw("a.img", 0, None));
        assert_eq!(CodeFile::parse_raw("a.img:16-0X20:0x4000".into()), raw("a.img", 16, Some(32)));
        assert_eq!(CodeFile::parse_raw("a:b.img:0x4000".into()), raw("a:b.img", 0, None));
        assert!(CodeFile::parse_raw("a.img".into()).is_err());
    }

    #[test]
    fn a_cpu_is_named_with_or_without_its_stepping() {
        assert_eq!(parse_cpu("6/85/4"), Ok(CpuModel { family: 6, model: 85, stepping: 4 }));
        assert_eq!(parse_cpu("6/0x55"), Ok(CpuModel { family: 6, model: 85, stepping: 0 }));
        for wrong in ["", "6", "6/85/4/1", "6/85/999", "skylake"] {
            assert!(parse_cpu(wrong).is_err(), "{wrong}");
        }
    }
}
