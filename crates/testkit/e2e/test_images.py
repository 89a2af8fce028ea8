"""The real SmolVLM through the official clients, on pictures that are drawn here, and against `transformers`."""

import base64
import io

import anthropic
import openai
import pytest
import transformers
from conftest import post, serving, skip_without_hub
from PIL import ExifTags, Image, ImageDraw, ImageFont

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# By default any picture is scaled up to a dozen tiles or more. This makes a wide one two tiles and the whole.
TWO_TILES = {"size": {"longest_edge": 1024}}
READ = "What is written in the picture?"


def sign(word):
    picture = Image.new("RGB", (400, 180), "white")
    ImageDraw.Draw(picture).text((200, 90), word, fill="black", font=ImageFont.load_default(90), anchor="mm")
    return picture


def disc(colour):
    """Its background is transparent, and black underneath."""
    picture = Image.new("RGBA", (200, 200))
    ImageDraw.Draw(picture).ellipse((30, 30, 170, 170), fill=colour)
    return picture


def in_base64(picture, kind="png", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def data_url(picture, kind="png", **options):
    return f"data:image/{kind};base64,{in_base64(picture, kind, **options)}"


def asking(image_part, question):
    return [{"role": "user", "content": [image_part, {"type": "text", "text": question}]}]


def on_chat(picture, question=READ):
    return asking({"type": "image_url", "image_url": {"url": data_url(picture)}}, question)


@pytest.fixture(scope="module")
def url():
    skip_without_hub(MODEL)
    with serving(MODEL) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(MODEL)


def reference_inputs(processor, picture, **options):
    prompt = processor.apply_chat_template(asking({"type": "image"}, READ), add_generation_prompt=True)
    return processor(text=[prompt], images=[[picture]], **options)


@pytest.fixture(scope="module")
def reading(client):
    options = dict(max_tokens=12, temperature=0, logprobs=True, top_logprobs=5)
    return client.chat.completions.create(
        model=MODEL, messages=on_chat(sign("HOTEL")), extra_body={"mm_processor_kwargs": TWO_TILES}, **options
    )


@pytest.mark.parametrize("size", [(400, 180), (333, 1000), (64, 64)])
def test_the_prompt_is_that_of_transformers(url, processor, size):
    picture = Image.new("RGB", size)
    expected = reference_inputs(processor, picture)["input_ids"][0]
    assert post(f"{url}/tokenize", {"messages": on_chat(picture)})["tokens"] == list(expected)


def test_chat_reads_a_word_that_spans_two_tiles(client, reading, processor):
    # To the open question this model says only that there is text, as it does in transformers.
    messages = on_chat(sign("HOTEL"), "Read the word in the picture. Answer with that word only.")
    reply = client.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=12, temperature=0, extra_body={"mm_processor_kwargs": TWO_TILES}
    )
    assert "hotel" in reply.choices[0].message.content.lower()
    assert reading.usage.prompt_tokens == len(reference_inputs(processor, sign("HOTEL"), **TWO_TILES)["input_ids"][0])


def test_the_first_tokens_logprobs_are_those_of_transformers(reading, processor):
    torch = pytest.importorskip("torch", reason="the comparison with transformers needs torch")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    inputs = reference_inputs(processor, sign("HOTEL"), return_tensors="pt", **TWO_TILES)
    with torch.no_grad():
        best = model(**inputs).logits[0, -1].log_softmax(-1).topk(20)
    expected = {processor.decode(token): score.item() for token, score in zip(best.indices, best.values, strict=True)}
    errors = [abs(top.logprob - expected[top.token]) for top in reading.choices[0].logprobs.content[0].top_logprobs]
    print(f"the five likeliest tokens are off by at most {max(errors):.4f}")
    assert max(errors) < 0.1


def test_responses_reads_a_photo_that_is_stored_on_its_side(client):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = data_url(sign("PIZZA").transpose(Image.Transpose.ROTATE_90), "jpeg", exif=exif)
    parts = [{"type": "input_image", "image_url": photo, "detail": "low"}, {"type": "input_text", "text": READ}]
    response = client.responses.create(
        model=MODEL, input=[{"role": "user", "content": parts}], max_output_tokens=16, temperature=0
    )
    assert "pizza" in response.output_text.lower()


def test_messages_tells_two_pictures_apart_that_have_the_same_tokens(url):
    one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as claude:
        for colour in ["red", "blue"]:
            source = {"type": "base64", "media_type": "image/webp", "data": in_base64(disc(colour), "webp")}
            messages = asking({"type": "image", "source": source}, "What colour is the circle?")
            reply = claude.messages.create(
                model=MODEL, messages=messages, max_tokens=12, extra_body={"temperature": 0, **one_tile}
            )
            assert colour in reply.content[0].text.lower()
            count = claude.messages.count_tokens(model=MODEL, messages=messages, extra_body=one_tile)
            assert count.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
