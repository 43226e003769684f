//! What a process has mapped.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ptrec_raw::{Address, Tid};

use super::procfs;

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub range: Range<Address>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    pub inode: u64,
    /// A file's path, a name such as `[vdso]`, or nothing.
    pub path: Vec<u8>,
}

impl Region {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = text()?.split_once('-')?;
        let access = text()?;
        let offset = hex(text()?)?;
        let _device = text()?;
        let inode = text()?.parse().ok()?;
        Some(Self {
            range: Address(hex(start)?)..Address(hex(end)?),
            readable: access.contains('r'),
            writable: access.contains('w'),
            executable: access.contains('x'),
            shared: access.contains('s'),
            offset,
            inode,
            path: with_newlines(fields.next().unwrap_or_default().trim_ascii_start()),
        })
    }

    pub fn length(&self) -> u64 {
        self.range.end.0 - self.range.start.0
    }

    pub fn is_file(&self) -> bool {
        self.path.starts_with(b"/")
    }

    /// The address at which this byte of the file is mapped.
    pub fn address_of(&self, file_offset: u64) -> Option<Address> {
        let distance = file_offset.checked_sub(self.offset)?;
        (distance < self.length()).then(|| self.range.start.plus(distance))
    }

    /// The offset in the file of an address in this region.
    pub fn offset_of(&self, address: Address) -> u64 {
        self.offset.wrapping_add(address.0 - self.range.start.0)
    }

    /// As [`Self::try_open`], for callers that mark a file as missing whatever the reason.
    pub fn open(&self, tid: Tid) -> Option<File> {
        self.try_open(tid).ok().flatten()
    }

    /// Opens the very file that is mapped, even if it has been replaced or deleted. `None` means that there is no
    /// such file or that it is not permitted. An error is a shortage of ours, such as of descriptors.
    pub fn try_open(&self, tid: Tid) -> io::Result<Option<File>> {
        if !self.is_file() {
            return Ok(None);
        }
        // Devices are never opened: that can have effects.
        let open_if_mapped = |path: &Path| {
            let about = path.metadata()?;
            (about.is_file() && about.ino() == self.inode).then(|| File::open(path)).transpose()
        };
        let mut outcome = Ok(None);
        for path in self.candidate_paths(tid) {
            match open_if_mapped(&path) {
                Ok(Some(file)) => return Ok(Some(file)),
                Err(error) if super::is_shortage(&error) => outcome = Err(error),
                _ => {}
            }
        }
        outcome
    }

    /// The paths that may lead to the mapped file. The later ones are only worked out if they are needed.
    fn candidate_paths(&self, tid: Tid) -> impl Iterator<Item = PathBuf> {
        let name = OsStr::from_bytes(&self.path);
        let mut in_its_root = procfs::path(tid, "root").into_os_string();
        in_its_root.push(name);
        // This finds even a deleted file, but needs privilege.
        let by_range =
            procfs::path(tid, &format!("map_files/{:x}-{:x}", self.range.start.0, self.range.end.0));
        // A deleted file or a memfd may still be the program itself, or be open in it.
        let program = procfs::path(tid, "exe");
        let descriptors = std::iter::once_with(move || std::fs::read_dir(procfs::path(tid, "fd")));
        let descriptors = descriptors.flatten().flatten().flatten().map(|entry| entry.path());
        // If the process has ended, only our own view of the name is left.
        [in_its_root.into(), by_range, program].into_iter().chain(descriptors).chain([name.into()])
    }
}

/// The kernel writes a newline in a path as `\012`, and escapes nothing else.
fn with_newlines(mut text: &[u8]) -> Vec<u8> {
    let mut path = Vec::with_capacity(text.len());
    while let Some(split) = text.split_first() {
        let (byte, rest) = text.strip_prefix(b"\\012").map_or(split, |rest| (&b'\n', rest));
        path.push(*byte);
        text = rest;
    }
    path
}

/// The argument of the `PROCMAP_QUERY` ioctl, as `linux/fs.h` declares it.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: u64,
    query_flags: u64,
    query_address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name_address: u64,
    build_id_address: u64,
}

const PROCMAP_QUERY: u32 = 0xc068_6611;

/// An address space's list of mappings. It stays readable after the process forbids new inspectors.
pub struct Maps(File);

impl Maps {
    pub fn open(tid: Tid) -> io::Result<Self> {
        File::open(procfs::path(tid, "maps")).map(Self)
    }

    /// As [`Self::read`], through this live thread if the first one is no more.
    pub fn read_through(&self, tid: Tid) -> io::Result<Vec<Region>> {
        self.read().or_else(|_| super::as_user_of(tid, || Self::open(tid))?.read())
    }

    /// The mapping that holds an address, without reading all. Fails before Linux 6.11, and does not know `[vsyscall]`.
    pub fn query(&self, address: Address) -> io::Result<Option<Region>> {
        let mut name = [0_u8; libc::PATH_MAX as usize];
        let mut query = Query {
            size: size_of::<Query>() as u64,
            query_address: address.0,
            name_size: name.len() as u32,
            name_address: name.as_mut_ptr().expose_provenance() as u64,
            ..Query::default()
        };
        // SAFETY: the kernel writes only to `query` and `name`, whose sizes it is given.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) } != 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) };
        }
        let [readable, writable, executable, shared] = [1, 2, 4, 8].map(|bit| query.flags & bit != 0);
        let Query { start, end, offset, inode, .. } = query;
        let path = name.iter().copied().take_while(|&byte| byte != 0).collect();
        Ok(Some(Region {
            range: Address(start)..Address(end),
            readable,
            writable,
            executable,
            shared,
            offset,
            inode,
            path,
        }))
    }

    /// The mappings now, in order. Fails once the thread that this was opened for has been reaped.
    pub fn read(&self) -> io::Result<Vec<Region>> {
        let mut file = &self.0;
        let mut text = Vec::with_capacity(16 << 10);
        file.rewind()?;
        file.read_to_end(&mut text)?;
        Ok(text.split(|&byte| byte == b'\n').filter_map(Region::parse).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_says_what_the_list_does() {
        let maps = Maps::open(Tid(std::process::id().cast_signed())).unwrap();
        if maps.query(Address(0)).is_err() {
            return eprintln!("skipped: this kernel has no PROCMAP_QUERY");
        }
        let mut code = maps.read().unwrap();
        code.retain(|region| region.executable && !region.path.is_empty() && !region.range.start.is_kernel());
        assert!(code.len() > 1);
        for region in code {
            assert_eq!(maps.query(region.range.start.plus(1)).unwrap(), Some(region));
        }
        assert_eq!(maps.query(Address(0)).unwrap(), None);
    }

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let region = Region::parse(b"7f00-9f00 r-xp 00001000 fe:00 12     /a b/\xff (deleted)").unwrap();
        assert_eq!(region.path, b"/a b/\xff (deleted)");
        assert!(region.executable && !region.writable && !region.shared);
        assert_eq!(region.address_of(0x1010), Some(Address(0x7f10)));
        assert_eq!(Region::parse(b"1000-2000 rw-p 00000000 00:00 0 ").unwrap().path, b"");
    }
}
