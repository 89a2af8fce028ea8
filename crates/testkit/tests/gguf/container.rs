//! The reader of the container, and what it says of each kind of broken file.

use std::os::unix::fs::FileExt;

use hilt_executor::gguf::{Gguf, Metadata, is_gguf, split_names};
use serde_json::json;
use tempfile::TempDir;

use super::writer::{GgufFile, Tensor};

fn two_tensors() -> GgufFile {
    let blocks = Tensor { type_id: 12, data: vec![7; 3 * 2 * 144], ..Tensor::ones("b", &[3, 512]) };
    GgufFile::default().with_tensor(Tensor::ones("a", &[9])).with_tensor(blocks)
}

fn open(bytes: &[u8]) -> Result<Gguf, String> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, bytes).unwrap();
    Gguf::open(&path).map_err(|error| error.to_string())
}

/// `bytes` with the first `old` in them overwritten.
fn overwritten(mut bytes: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let start = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[start..][..new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn values_of_every_type_are_read() {
    let file = GgufFile::default()
        .with("u8", 200_u8)
        .with("i8", -3_i8)
        .with("i16", 300_i16)
        .with("u64", u64::MAX)
        .with("i64", i64::MIN)
        .with("f32", 1e-5_f32)
        .with("f64", 0.5_f64)
        .with("flag", true)
        .with("text", "é")
        .with("texts", vec!["a", "", "bc"])
        .with("numbers", vec![1_i32, 2])
        .with("long", vec![0_u8; 1025]);
    let metadata = open(&file.to_bytes()).unwrap().metadata;
    assert_eq!(["u8", "i16", "u64"].map(|key| metadata.integer(key).unwrap().unwrap()), [200, 300, u64::MAX]);
    assert_eq!(["f32", "f64", "i8"].map(|key| metadata.float(key).unwrap().unwrap()), [1e-5, 0.5, -3.0]);
    assert_eq!(metadata.boolean("flag"), Ok(Some(true)));
    assert_eq!(metadata.string("text"), Ok(Some("é")));
    assert_eq!(metadata.string("absent"), Ok(None));
    assert_eq!(metadata.strings("texts"), Ok(Some(vec!["a", "", "bc"])));
    assert_eq!(metadata.integers("numbers"), Ok(Some(vec![1, 2])));
    assert_eq!(metadata.floats("numbers"), Ok(Some(vec![1.0, 2.0])));
    let as_json = ["i64", "f32", "text", "numbers", "texts", "long"].map(|key| metadata.json(key));
    assert_eq!(json!(as_json), json!([i64::MIN, 1e-5, "é", [1, 2], null, null]));

    assert!(metadata.integer("i8").unwrap_err().starts_with("i8: expected an integer that is not negative"));
    assert_eq!(metadata.float("numbers").unwrap_err(), "numbers: expected a number, but found an array of integers");
    assert_eq!(metadata.strings("text").unwrap_err(), "text: expected an array, but found a string");
    assert_eq!(metadata.floats("texts").unwrap_err(), "texts: item 0 is not a number");
}

#[test]
fn tensors_are_found_in_both_versions_and_with_any_alignment() {
    let version_2 = overwritten(two_tensors().to_bytes(), b"GGUF\x03", b"GGUF\x02");
    // The header ends in the second half of 64 bytes, so the writer's padding to 32 is right for 64 too.
    let aligned_to_64 = two_tensors().with("general.alignment", 64_u32).with("padding", "of 16 characters").to_bytes();
    for bytes in [two_tensors().to_bytes(), version_2, aligned_to_64] {
        let model = open(&bytes).unwrap();
        let tensor = &model.tensors["b"];
        assert_eq!((tensor.ggml_type.name, &tensor.shape[..], tensor.len), ("Q4_K", &[3, 512][..], 864));
        let mut data = vec![0; tensor.len];
        model.parts[tensor.part].file.read_exact_at(&mut data, tensor.start).unwrap();
        assert_eq!(data, [7; 864]);
    }
}

#[test]
fn a_broken_file_is_explained() {
    let whole = two_tensors().with("key1", "text").with("key2", vec![1_u8]).to_bytes();
    let edited = |old: &[u8], new: &[u8]| overwritten(whole.clone(), old, new);
    let changed = |change: fn(&mut Tensor)| {
        let mut file = two_tensors();
        change(&mut file.tensors[1]);
        file.to_bytes()
    };
    let cases = [
        (b"<!DOCTYPE html>".to_vec(), "this is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "this is a Git LFS pointer"),
        (Vec::new(), "truncated"),
        (edited(b"GGUF", b"GGUF\0\0\0\x03"), "big-endian"),
        (edited(b"GGUF", b"GGUF\x01"), "GGUF version 1 is not supported"),
        (edited(b"GGUF", b"GGUF\x03\0\0\0\xff\xff\xff\xff"), "4294967295 tensors, and the limit is"),
        (edited(b"key2", b"key1"), "key1: the header has this key twice"),
        (edited(b"key1", b"key1\x0d"), "key1: its type has the unknown id 13"),
        (edited(b"key1", b"key1\x08\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff"), "key1: the header goes on past"),
        (edited(b"key2", b"key2\x09\0\0\0\0\0\0\0\xff\xff\xff\xff"), "key2: it has 4294967295 items"),
        (edited(b"key2", b"key2\x09\0\0\0\x09"), "key2: it is an array of arrays"),
        (two_tensors().with("general.alignment", 0_u32).to_bytes(), "general.alignment: 0 is not a power of two"),
        (changed(|tensor| tensor.type_id = 999), "tensor b: its type has the unknown id 999"),
        (changed(|tensor| tensor.type_id = 31), "tensor b: its type, Q4_0_4_4, is no longer part of GGUF"),
        (changed(|tensor| tensor.shape = vec![8, 192]), "tensor b: its rows have 192 values, but Q4_K needs"),
        (changed(|tensor| tensor.shape = vec![1 << 40, 1 << 40]), "is too large"),
        (changed(|tensor| tensor.shape = vec![1 << 40, 0, 1 << 40]), "is too large"),
        (changed(|tensor| tensor.shape = vec![1, 1, 1, 1, 256]), "tensor b: it has 5 dimensions"),
        (changed(|tensor| tensor.name = "a".into()), "tensor a: the header lists it twice"),
        (changed(|tensor| tensor.offset = Some(32)), "tensor b: its data overlaps that of a"),
        (changed(|tensor| tensor.offset = Some(40)), "tensor b: its offset 40 is not a multiple of 32"),
        (changed(|tensor| tensor.offset = Some(u64::MAX - 31)), "tensor b: its 864 bytes start at offset"),
        (whole[..whole.len() - 1].to_vec(), "the file is truncated, so download it again"),
    ];
    for (bytes, expected) in cases {
        let error = open(&bytes).err().expect(expected);
        assert!(error.contains("model.gguf: ") && error.contains(expected), "{expected}: {error}");
    }
}

#[test]
fn a_split_is_opened_from_any_part_and_its_parts_must_agree() {
    let folder = TempDir::new().unwrap();
    let parts = two_tensors().with("general.name", "tiny").split("m", 2);
    let paths = Vec::from_iter(parts.iter().map(|(name, part)| part.write(folder.path(), name)));
    let model = Gguf::open(&paths[1]).unwrap();
    assert_eq!(Vec::from_iter(model.parts.into_iter().map(|part| part.path)), paths);
    assert_eq!([model.tensors["a"].part, model.tensors["b"].part], [0, 1]);
    assert_eq!(Metadata::read(&paths[1]).unwrap().string("general.name"), Ok(Some("tiny")));

    let error = |path| Gguf::open(path).err().unwrap().to_string();
    let (name, second) = &parts[1];
    for (wrong, expected) in [
        (second.clone().with("split.no", 0_u16), "split.no is 0, but the file's name implies 1"),
        (second.clone().with("split.count", 3_u16), "split.count is 3, but the file's name implies 2"),
        (second.clone().with_tensor(Tensor::ones("a", &[1])), "tensor a: part 1 has it too"),
        (second.clone().with_tensor(Tensor::ones("c", &[1])), "split.tensors.count is 2, but the parts hold 3"),
    ] {
        wrong.write(folder.path(), name);
        assert!(error(&paths[0]).contains(expected), "{}", error(&paths[0]));
    }
    std::fs::remove_file(&paths[1]).unwrap();
    assert!(error(&paths[0]).contains("m-00002-of-00002.gguf: part 2 of 2 is missing"));
    let renamed = parts[0].1.write(folder.path(), "renamed.gguf");
    assert!(error(&renamed).contains("must keep their names"));
}

#[test]
fn files_are_known_by_their_names_or_their_magic() {
    assert_eq!(split_names("a-b-00002-of-00002.GGUF"), ["a-b-00001-of-00002.GGUF", "a-b-00002-of-00002.GGUF"]);
    for name in ["a.gguf", "a-1-of-2.gguf", "a-00003-of-00002.gguf", "a-00000-of-00000.gguf", "ééé", ""] {
        assert_eq!(split_names(name), [name]);
    }
    let folder = TempDir::with_suffix(".gguf").unwrap();
    assert!(is_gguf(&two_tensors().write(folder.path(), "sha256-0123")));
    assert!(is_gguf(&folder.path().join("absent.gguf")));
    assert!(!is_gguf(folder.path()) && !is_gguf(&hilt_testkit::tiny_model("llama3").join("config.json")));
}
