//! The kinds of image file, and those that are damaged or too large.

use std::io::Write;

use flate2::write::ZlibEncoder;
use hilt_executor::Pixels;
use hilt_testkit::tiny_model;

use super::{QWEN, chat_image, data_url, fixture, handed, refusal, serve, showing, sizes};
use crate::support::{CHAT, files_in};

const COLOURS: [[u8; 3]; 4] = [[200, 30, 30], [30, 200, 30], [30, 30, 200], [255; 3]];
const GREYS: [[u8; 3]; 4] = [[0; 3], [85; 3], [170; 3], [255; 3]];

fn png_chunk(kind: &[u8; 4], data: &[u8]) -> Vec<u8> {
    let mut crc = flate2::Crc::new();
    crc.update(&[kind, data].concat());
    [&(data.len() as u32).to_be_bytes(), kind, data, &crc.sum().to_be_bytes()].concat()
}

/// A PNG file that states this size, and has no pixels. Counting its tokens must not need them.
pub(super) fn png_header(width: u32, height: u32) -> Vec<u8> {
    let header = [&width.to_be_bytes()[..], &height.to_be_bytes(), &[8, 2, 0, 0, 0]].concat();
    [&b"\x89PNG\r\n\x1a\n"[..], &png_chunk(b"IHDR", &header), &png_chunk(b"IDAT", &[0x78, 0x9c])].concat()
}

/// How far the middles of a picture's quarters are from these colours, in reading order.
fn distance(pixels: &Pixels, colours: [[u8; 3]; 4]) -> u8 {
    let middles = [(12, 8), (36, 8), (12, 24), (36, 24)];
    let found = middles.into_iter().flat_map(|(x, y)| &pixels.rgb()[3 * (y * pixels.width() + x)..][..3]);
    found.zip(colours.as_flattened()).map(|(found, expected)| found.abs_diff(*expected)).max().unwrap()
}

#[tokio::test]
async fn every_kind_of_file_gives_the_upright_picture_on_white() {
    let (server, fake) = serve(QWEN, "", &[]).await;
    let files = files_in(&tiny_model("vision/formats"));
    assert_eq!(files.len(), 19);
    // The URL calls each of them a PNG.
    for (name, file) in files {
        let request = handed(&server, &fake, CHAT, &showing(&[chat_image(&data_url(&file))])).await;
        assert_eq!(sizes(&request), [[48, 32]], "{name}");
        let distance = distance(&request.images[0].pixels, if name.starts_with("grey") { GREYS } else { COLOURS });
        assert!(distance <= 4, "{name}: {distance}");
    }
}

#[tokio::test]
async fn odd_but_whole_files_and_urls_are_read() {
    let (server, fake) = serve(QWEN, "", &[]).await;
    let png = fixture("formats/plain.png");
    let url = data_url(&png);
    let (start, base64) = url.split_once(',').unwrap();
    let lines: Vec<&str> = base64.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()).collect();

    // Its colour profile unpacks to far more than the file holds.
    let mut profile = ZlibEncoder::new(b"p\0\0".to_vec(), flate2::Compression::fast());
    profile.write_all(&vec![0; 3 << 20]).unwrap();
    let (header, rest) = png.split_at(33);
    let with_profile = [header, &png_chunk(b"iCCP", &profile.finish().unwrap()), rest].concat();
    // Phones put a video after the picture.
    let with_trailer = [&fixture("formats/plain.jpg")[..], b"\xff\xda a video"].concat();

    for url in [
        format!("{start},{}\r\n", lines.join("\r\n")),
        url.trim_end_matches('=').into(),
        url.replace('+', "%2B").replace('=', "%3D"),
        format!(" DATA:image/jpg;charset=utf-8;BASE64,{base64}"),
        data_url(&with_profile),
        data_url(&with_trailer),
    ] {
        let request = handed(&server, &fake, CHAT, &showing(&[chat_image(&url)])).await;
        assert!(distance(&request.images[0].pixels, COLOURS) <= 4, "{url}");
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_refused_with_the_cause() {
    let (server, fake) = serve(QWEN, "limits_config: {max_image_mib: 1, max_image_pixels: 1000000}", &[]).await;
    let cut_short = |name: &str| {
        let file = fixture(&format!("formats/{name}"));
        data_url(&file[..file.len() - 40])
    };
    // The end of a thumbnail is not the end of the file.
    let jpeg = fixture("formats/plain.jpg");
    let with_thumbnail = [&jpeg[..2], b"\xff\xe1\x00\x04\xff\xd9", &jpeg[2..jpeg.len() - 40]].concat();
    let huge_frame = b"GIF89a\x08\0\x08\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x00\x10\x00\x10\0\x02\x02\x44\x01\0;";
    let local_file = tiny_model("vision/formats/plain.png").display().to_string();
    for (url, cause) in [
        (cut_short("plain.png"), "the image is damaged"),
        (cut_short("plain.jpg"), "the JPEG file is cut short"),
        (cut_short("progressive.jpg"), "the JPEG file is cut short"),
        (data_url(&with_thumbnail), "the JPEG file is cut short"),
        (cut_short("lossy.webp"), "the image is damaged"),
        (cut_short("transparent.gif"), "the image is damaged"),
        (data_url(b""), "must be a PNG, JPEG, WebP or GIF file"),
        (data_url(b"<svg/>"), "must be a PNG, JPEG, WebP or GIF file"),
        (data_url(b"BM a bitmap"), "must be a PNG, JPEG, WebP or GIF file"),
        ("data:image/png;base64,*".into(), "not valid base64"),
        (data_url(&vec![0; (1 << 20) + 1]), "above 1 MiB (the server's limits_config.max_image_mib)"),
        (data_url(&png_header(1001, 1000)), "above 1000000 pixels (the server's limits_config.max_image_pixels)"),
        (data_url(&png_header(1, 40_000)), "each side must be from 1 to 32768"),
        (data_url(&png_header(201, 1)), "one side over 200 times the other"),
        (data_url(huge_frame), "too large to decode"),
        (format!("file://{local_file}"), "must start with `data:image/png;base64,`"),
        (local_file, "must start with `data:image/png;base64,`"),
    ] {
        let message = refusal(&server, CHAT, &showing(&[chat_image(&url)])).await;
        assert!(message.starts_with("messages[0].content[0]: ") && message.contains(cause), "{cause}: {message}");
    }
    assert!(fake.requests().is_empty());
}

#[tokio::test]
async fn no_damage_to_a_file_fails_the_server() {
    let (server, _) = serve(QWEN, "limits_config: {max_image_pixels: 10000}", &[]).await;
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, file) in files_in(&tiny_model("vision/formats")) {
        for _ in 0..12 {
            let mut damaged = file.clone();
            for _ in 0..rng.usize(1..4) {
                damaged[rng.usize(..file.len())] = rng.u8(..);
            }
            let (status, reply) = server.post(CHAT, &showing(&[chat_image(&data_url(&damaged))])).await;
            assert!(status == 200 || status == 400, "{name} as {}: {reply}", data_url(&damaged));
        }
    }
}
