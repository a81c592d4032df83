"""These download SmolLM2-135M and distilgpt2, so they run only with `-m real_models`."""

import pytest

import pplreg
from pplreg.core.settings import Settings
from pplreg.inputs.corpus import load_corpus
from pplreg.inputs.suite import load_suite
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner

pytestmark = pytest.mark.real_models

# Hugging Face transformers in float32, on the first four chunks of wiki.test.raw.
TRANSFORMERS = {
    "smollm2-f16": [10.1419, 23.2189, 15.1638, 16.3938],
    "distilgpt2-f16": [24.8480, 54.4926, 42.7552, 37.0620],
}


@pytest.fixture(params=TRANSFORMERS)
def case(request):
    return load_suite("default").select([request.param])[0]


def test_float32_matches_transformers(case, wikitext):
    result = pplreg.score(case.model, wikitext, quantize="F32", chunks=4, backend="cpu")
    assert [chunk.ppl for chunk in result.cases[0].chunks] == pytest.approx(TRANSFORMERS[case.id], rel=5e-4)


def test_the_sample_fills_the_longest_context(case):
    with Runner(Options(backend="cpu")) as runner:
        model, text = runner.models.get(case.model, None).path, load_corpus("sample").text
        assert len(runner.engines.tested.tokenize(model, text, None, Settings())) > 8192


def test_windows_tokenize_as_the_whole_of_wikitext_does(case, wikitext):
    from llama_cpp import Llama

    with Runner(Options(backend="cpu")) as runner:
        model, text = runner.models.get(case.model, None).path, load_corpus("wikitext-2").text
        whole = Llama(str(model), vocab_only=True, verbose=False).tokenize(text.encode(), special=False)
        assert runner.engines.tested.tokenize(model, text, None, Settings()).tolist() == whole
