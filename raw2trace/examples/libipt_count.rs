//! The benchmark's peer: counts the instructions of a `raw2trace --extract` folder with libipt at its best.
//!
//! Usage: `libipt_count block|instruction FOLDER`. Code comes from mapped files in a shared section cache.

use std::ffi::{CString, c_int};
use std::mem::zeroed;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

use anyhow::{Context, Result, bail};
use libipt_sys as sys;

const EVENT_PENDING: c_int = sys::pt_status_flag_pts_event_pending as c_int;

/// libipt's two decoders have the same calls under different names.
macro_rules! counter {
    ($name:ident, $alloc:ident, $image:ident, $sync:ident, $event:ident, $next:ident, $free:ident, $count:expr) => {
        fn $name(packets: &mut [u8], image: *mut sys::pt_image) -> u64 {
            // SAFETY: zeros are valid for libipt's plain structures, and the packets and image outlive the decoder.
            unsafe {
                let mut config: sys::pt_config = zeroed();
                config.size = size_of_val(&config);
                (config.begin, config.end) =
                    (packets.as_mut_ptr_range().start, packets.as_mut_ptr_range().end);
                let (decoder, mut event, mut item, mut total) = (sys::$alloc(&config), zeroed(), zeroed(), 0);
                sys::$image(decoder, image);
                let mut status = sys::$sync(decoder);
                while status >= 0 {
                    if status & EVENT_PENDING != 0 {
                        status = sys::$event(decoder, &mut event, size_of_val(&event));
                    } else {
                        status = sys::$next(decoder, &mut item, size_of_val(&item));
                        total += $count(&item, status);
                    }
                }
                sys::$free(decoder);
                total
            }
        }
    };
}

counter!(
    count_blocks,
    pt_blk_alloc_decoder,
    pt_blk_set_image,
    pt_blk_sync_forward,
    pt_blk_event,
    pt_blk_next,
    pt_blk_free_decoder,
    |block: &sys::pt_block, _| u64::from(block.ninsn)
);
counter!(
    count_instructions,
    pt_insn_alloc_decoder,
    pt_insn_set_image,
    pt_insn_sync_forward,
    pt_insn_event,
    pt_insn_next,
    pt_insn_free_decoder,
    |_: &sys::pt_insn, status| u64::from(status >= 0)
);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (count, folder): (fn(&mut [u8], _) -> u64, _) = match &arguments[..] {
        [kind, folder] if kind == "block" => (count_blocks, Path::new(folder)),
        [kind, folder] if kind == "instruction" => (count_instructions, Path::new(folder)),
        _ => bail!("usage: libipt_count block|instruction FOLDER"),
    };
    let files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let of_kind =
        |kind: &'static str| files.iter().filter(move |file| file.extension() == Some(kind.as_ref()));
    // SAFETY: the names may be null.
    let (cache, image) = unsafe { (sys::pt_iscache_alloc(null()), sys::pt_image_alloc(null())) };
    for file in of_kind("img") {
        let address =
            u64::from_str_radix(file.file_stem().and_then(|it| it.to_str()).context("no address")?, 16)?;
        let name = CString::new(file.as_os_str().as_bytes())?;
        // SAFETY: the cache and the image are never freed, and libipt copies the name.
        unsafe {
            sys::pt_iscache_set_limit(cache, u64::MAX);
            let section = sys::pt_iscache_add_file(cache, name.as_ptr(), 0, u64::MAX, address);
            sys::pt_image_add_cached(image, cache, section, null());
        }
    }
    let counts = of_kind("pt").map(|file| Ok(count(&mut std::fs::read(file)?, image)));
    println!("{}", counts.sum::<Result<u64>>()?);
    Ok(())
}
