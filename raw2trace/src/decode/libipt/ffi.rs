//! A thin, safe wrapper around libipt's block decoder.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::marker::PhantomData;
use std::mem::zeroed;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null};

use libipt_sys as sys;
use ptrec_raw::{Address, CpuModel};
use ptrec_trace::Mode;

/// How much of the files libipt may keep mapped while no decoder uses them.
const MAPPED_BYTES: u64 = 256 << 20;

/// Fills a buffer with the code at an address, and gives how many bytes there were.
pub type ReadCode<'a> = &'a dyn Fn(Address, &mut [u8]) -> usize;

/// Mapped files, with what libipt has learnt about their code.
pub struct Sections(NonNull<sys::pt_image_section_cache>);

/// A part of a file at an address.
#[derive(Clone, Copy)]
pub struct SectionId(c_int);

impl Default for Sections {
    fn default() -> Self {
        // SAFETY: the name may be null, and the limit is set on the cache that was just made.
        unsafe {
            let cache = NonNull::new(sys::pt_iscache_alloc(null())).expect("out of memory");
            sys::pt_iscache_set_limit(cache.as_ptr(), MAPPED_BYTES);
            Self(cache)
        }
    }
}

impl Sections {
    pub fn add(&mut self, file: &Path, offset: u64, length: u64, address: Address) -> Option<SectionId> {
        let name = CString::new(file.as_os_str().as_bytes()).ok()?;
        // SAFETY: the cache is alive, and libipt copies the name.
        let id =
            unsafe { sys::pt_iscache_add_file(self.0.as_ptr(), name.as_ptr(), offset, length, address.0) };
        (id > 0).then_some(SectionId(id))
    }
}

impl Drop for Sections {
    fn drop(&mut self) {
        // SAFETY: decoders borrow the cache, so none is left.
        unsafe { sys::pt_iscache_free(self.0.as_ptr()) }
    }
}

/// What libipt found next.
#[derive(Clone, Copy, Debug)]
pub enum LibiptItem {
    /// Instructions at consecutive addresses, of which only the last may branch.
    Block {
        address: Address,
        instructions: usize,
        mode: Mode,
    },
    /// Control got here, and libipt cannot read the instruction.
    Unreadable(Address),
    Enabled(Address),
    Disabled(Option<Address>),
    Async {
        from: Address,
        to: Option<Address>,
    },
    Overflow(Option<Address>),
    Transaction {
        at: Option<Address>,
        speculative: bool,
        aborted: bool,
    },
    Mode(Mode),
    Other,
}

/// Why libipt goes no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LibiptError {
    End,
    NoCode,
    BadInstruction,
    BadPacket,
    Mismatch,
}

pub struct BlockDecoder<'a> {
    decoder: NonNull<sys::pt_block_decoder>,
    /// Boxed, because libipt keeps its address.
    _read: Box<ReadCode<'a>>,
    status: c_int,
    packets: PhantomData<&'a [u8]>,
}

impl<'a> BlockDecoder<'a> {
    /// A decoder at the PSB with which `packets` begins. It reads code from `mapped` first.
    pub fn new(
        packets: &'a [u8],
        cpu: Option<CpuModel>,
        sections: &'a Sections,
        mapped: &[SectionId],
        read: ReadCode<'a>,
    ) -> Self {
        let mut config = configure(packets, cpu);
        let read = Box::new(read);
        // SAFETY: the flags are plain bits. libipt copies the configuration and only reads the packets, and these,
        // the cache and the boxed callback all outlive the decoder.
        unsafe {
            config.flags.variant.block.set_end_on_call(1);
            config.flags.variant.block.set_end_on_jump(1);
            let decoder = NonNull::new(sys::pt_blk_alloc_decoder(&config)).expect("out of memory");
            let image = sys::pt_blk_get_image(decoder.as_ptr());
            for section in mapped {
                sys::pt_image_add_cached(image, sections.0.as_ptr(), section.0, null());
            }
            sys::pt_image_set_callback(image, Some(read_code), (&raw const *read).cast_mut().cast());
            Self {
                decoder,
                _read: read,
                status: sys::pt_blk_sync_set(decoder.as_ptr(), 0),
                packets: PhantomData,
            }
        }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<LibiptItem, LibiptError> {
        if self.status < 0 {
            return Err(error_of(self.status));
        }
        if self.status as u32 & sys::pt_status_flag_pts_event_pending != 0 {
            // SAFETY: all zeros is a valid event, and libipt writes no more than the size that it is given.
            let mut event: sys::pt_event = unsafe { zeroed() };
            // SAFETY: as above.
            self.status =
                unsafe { sys::pt_blk_event(self.decoder.as_ptr(), &mut event, size_of_val(&event)) };
            return Ok(if self.status < 0 { LibiptItem::Other } else { translate(&event) });
        }
        if self.status as u32 & sys::pt_status_flag_pts_eos != 0 {
            return Err(LibiptError::End);
        }
        // SAFETY: all zeros is a valid block, and libipt writes no more than the size that it is given.
        let mut block: sys::pt_block = unsafe { zeroed() };
        // SAFETY: as above.
        self.status = unsafe { sys::pt_blk_next(self.decoder.as_ptr(), &mut block, size_of_val(&block)) };
        // A block that comes with an error holds the instructions before that.
        Ok(match block.ninsn {
            0 if self.status < 0
                && matches!(error_of(self.status), LibiptError::NoCode | LibiptError::BadInstruction) =>
            {
                LibiptItem::Unreadable(Address(block.ip))
            }
            0 => LibiptItem::Other,
            count => LibiptItem::Block {
                address: Address(block.ip),
                instructions: count.into(),
                mode: mode(block.mode),
            },
        })
    }
}

impl Drop for BlockDecoder<'_> {
    fn drop(&mut self) {
        // SAFETY: the decoder is ours, and is not used again.
        unsafe { sys::pt_blk_free_decoder(self.decoder.as_ptr()) }
    }
}

/// The length of the first instruction that `packets` leads to, unless it is a branch.
pub fn first_instruction(packets: &[u8], read: ReadCode) -> Option<usize> {
    // SAFETY: all zeros is a valid event and instruction. The decoder is freed before what it points to.
    let instruction = unsafe {
        let decoder = NonNull::new(sys::pt_insn_alloc_decoder(&configure(packets, None)))?.as_ptr();
        sys::pt_image_set_callback(
            sys::pt_insn_get_image(decoder),
            Some(read_code),
            (&raw const read).cast_mut().cast(),
        );
        let (mut event, mut instruction): (sys::pt_event, sys::pt_insn) = (zeroed(), zeroed());
        let mut status = sys::pt_insn_sync_set(decoder, 0);
        while status > 0 && status as u32 & sys::pt_status_flag_pts_event_pending != 0 {
            status = sys::pt_insn_event(decoder, &mut event, size_of_val(&event));
        }
        sys::pt_insn_next(decoder, &mut instruction, size_of_val(&instruction));
        sys::pt_insn_free_decoder(decoder);
        instruction
    };
    (instruction.iclass == sys::pt_insn_class_ptic_other).then_some(instruction.size.into())
}

fn configure(packets: &[u8], cpu: Option<CpuModel>) -> sys::pt_config {
    // SAFETY: all zeros is libipt's default configuration.
    let mut config: sys::pt_config = unsafe { zeroed() };
    config.size = size_of_val(&config);
    (config.begin, config.end) =
        (packets.as_ptr_range().start.cast_mut(), packets.as_ptr_range().end.cast_mut());
    if let Some(CpuModel { family, model, stepping }) = cpu {
        config.cpu = sys::pt_cpu { vendor: sys::pt_cpu_vendor_pcv_intel, family, model, stepping };
        // SAFETY: both point into `config`. For a CPU that it does not know, libipt sets no errata.
        unsafe { sys::pt_cpu_errata(&mut config.errata, &config.cpu) };
    }
    // Our scanner allows for this erratum on every CPU, so libipt must too.
    config.errata.set_bdm70(1);
    config
}

unsafe extern "C" fn read_code(
    buffer: *mut u8,
    size: usize,
    _: *const sys::pt_asid,
    ip: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the context is the `ReadCode` that was registered, and libipt gives a buffer of `size` bytes.
    let (read, buffer) = unsafe {
        buffer.write_bytes(0, size);
        (*context.cast::<ReadCode>(), std::slice::from_raw_parts_mut(buffer, size))
    };
    match read(Address(ip), buffer) {
        0 => -(sys::pt_error_code_pte_nomap as c_int),
        length => length as c_int,
    }
}

fn mode(mode: sys::pt_exec_mode) -> Mode {
    match mode {
        sys::pt_exec_mode_ptem_16bit => Mode::Bits16,
        sys::pt_exec_mode_ptem_32bit => Mode::Bits32,
        _ => Mode::Bits64,
    }
}

fn error_of(status: c_int) -> LibiptError {
    match status.unsigned_abs() {
        sys::pt_error_code_pte_eos => LibiptError::End,
        sys::pt_error_code_pte_nomap => LibiptError::NoCode,
        sys::pt_error_code_pte_bad_insn => LibiptError::BadInstruction,
        sys::pt_error_code_pte_bad_opc | sys::pt_error_code_pte_bad_packet => LibiptError::BadPacket,
        _ => LibiptError::Mismatch,
    }
}

fn translate(event: &sys::pt_event) -> LibiptItem {
    let known = |ip| (event.ip_suppressed() == 0).then_some(Address(ip));
    let variant = &event.variant;
    // SAFETY: the event's type says which field of the union libipt wrote.
    unsafe {
        match event.type_ {
            sys::pt_event_type_ptev_enabled => LibiptItem::Enabled(Address(variant.enabled.ip)),
            // A PSB+ without a FUP only says that tracing is off.
            sys::pt_event_type_ptev_disabled if event.status_update() == 0 => {
                LibiptItem::Disabled(known(variant.disabled.ip))
            }
            sys::pt_event_type_ptev_async_disabled => {
                LibiptItem::Async { from: Address(variant.async_disabled.at), to: None }
            }
            sys::pt_event_type_ptev_async_branch => LibiptItem::Async {
                from: Address(variant.async_branch.from),
                to: known(variant.async_branch.to),
            },
            sys::pt_event_type_ptev_overflow => LibiptItem::Overflow(known(variant.overflow.ip)),
            sys::pt_event_type_ptev_exec_mode => LibiptItem::Mode(mode(variant.exec_mode.mode)),
            sys::pt_event_type_ptev_tsx if event.status_update() == 0 => LibiptItem::Transaction {
                at: known(variant.tsx.ip),
                speculative: variant.tsx.speculative() != 0,
                aborted: variant.tsx.aborted() != 0,
            },
            _ => LibiptItem::Other,
        }
    }
}
