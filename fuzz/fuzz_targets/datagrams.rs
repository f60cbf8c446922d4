#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drainline_fuzz_targets::datagrams(input));
