"""The text encoder, the decoupling transformer and their objectives."""

import numpy as np
import pytest
import torch
import transformers
from support import (
    MINILM,
    create_preset_spec,
    create_tiny_network,
    create_tiny_spec,
    create_trainer,
    predict_ab,
)

from ct2.captions.words import MAX_LETTERS, normalize_caption
from ct2.inference.torch_predictor import TorchPredictor
from ct2.models.directory import ModelDirectory
from ct2.models.weights import load_network
from ct2.networks.decoupling import CaptionAttention
from ct2.networks.grounding import Grounding
from ct2.networks.lcoder import LCoDer
from ct2.networks.network import TrainingOutput
from ct2.storage import parse_location
from ct2.training.initial_model import build_initial_spec, write_initial_model
from ct2.training.objective import Targets
from ct2.training.objectives import GroundingObjective, build_objectives
from ct2.training.settings import TrainSettings

LIGHTNESS = 100 * torch.rand(2, 1, 32, 48, generator=torch.Generator().manual_seed(0))
CAPTIONS = ["a red snowmobile beside a blue house", "green hat"]


def test_the_text_encoder_matches_bert_with_subwords_averaged():
    network = create_tiny_network("lcoder-light", text_depth=None)
    text_encoder, tokenize = network.language.text, TorchPredictor(network).tokenize_captions
    word_vectors, word_mask = text_encoder(tokenize(CAPTIONS))
    bert = transformers.AutoModel.from_pretrained(MINILM).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    assert word_mask.sum(dim=1).tolist() == [7, 2]
    for row, caption in enumerate(CAPTIONS):
        encoding = tokenizer(caption, return_tensors="pt")
        states = bert(**encoding, output_hidden_states=True).hidden_states
        token_vectors = torch.cat([states[0], states[-1]], dim=2)[0]
        for index in range(len(caption.split())):
            expected = token_vectors[slice(*encoding.word_to_tokens(index))].mean(dim=0)
            torch.testing.assert_close(word_vectors[row, index], expected, atol=1e-4, rtol=0)
    longest_caption = normalize_caption("ŋ" * 5 + " " + "qzx" * (MAX_LETTERS // 3 - 2))
    assert text_encoder(tokenize([longest_caption]))[0].isfinite().all()


@pytest.mark.parametrize("bidirection", [True, False])
@pytest.mark.parametrize("evolution", [True, False])
def test_the_decoupling_blocks_match_a_direct_implementation(bidirection, evolution):
    network = create_tiny_network("lcoder-small", bidirection=bidirection, evolution=evolution)
    language, tokenize = network.language, TorchPredictor(network).tokenize_captions
    language.occm.bias.data[:] = -2  # gives OCCM column sums both above and below 1
    patches = torch.randn(2, 6, 64, generator=torch.Generator().manual_seed(0))
    actual, _ = language(patches, None, tokenize(CAPTIONS))
    for row, caption in enumerate(CAPTIONS):  # unbatched, so without padding
        encoded, word_count = language.text(tokenize([caption]))[0][0], len(caption.split())
        groups = [patches[row], *(mlp(encoded) for mlp in language.tokens)]
        x = torch.cat(
            [group + embedding for group, embedding in zip(groups, language.types, strict=True)]
        )
        image, objects, colors = slice(6), slice(6, 6 + word_count), slice(6 + word_count, None)
        for block in language.blocks:
            occm = language.occm(x[objects], x[colors]).sigmoid()
            q, k, v = block.attn.qkv(block.norm1(x)).chunk(3, dim=1)
            logits = q @ k.T / 8
            logits[image, colors] = logits[image, objects] @ occm / occm.sum(dim=0).clamp(min=1)
            logits[image, objects] = logits[objects, colors] = logits[colors, objects] = -torch.inf
            if not bidirection:
                logits[6:, image] = -torch.inf
            attention = logits.softmax(dim=1)
            attention[image, colors] *= occm.sum(dim=0).clamp(max=1)
            updated = x + block.attn.proj(attention @ v)
            updated = updated + block.mlp(block.norm2(updated))
            x = updated if evolution else torch.cat([updated[image], x[6:]])
        torch.testing.assert_close(actual[row], x[image], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("preset", "millions"), [("small", 28), ("base", 57), ("large", 151)])
def test_the_presets_have_the_parameter_counts_of_table_3(preset, millions):
    with torch.device("meta"):
        network = LCoDer(create_preset_spec(f"lcoder-{preset}"))
    assert round(sum(p.numel() for p in network.language.blocks.parameters()) / 1e6) == millions


@pytest.mark.parametrize("ablation", [{}, {"decoupling": False}, {"upsampler": False}])
@pytest.mark.parametrize("preset", ["lcoder-small", "lcoder-light"])
def test_every_trainable_parameter_gets_a_gradient(preset, ablation):
    network, pairs = create_tiny_network(preset, **ablation), torch.zeros(2, 64, 64)
    pairs[0, 2, 1] = pairs[1, 1, 0] = 1
    tokens = TorchPredictor(network).tokenize_captions(CAPTIONS)
    output = network(LIGHTNESS, (torch.arange(99) % 96).expand(2, -1), tokens)
    patch_indices, noun_indices = torch.zeros(2, 99).long(), torch.ones(2, 99).long()
    targets, losses = Targets(None, torch.ones(2, 99, 2), patch_indices, pairs, noun_indices), {}
    for objective in build_objectives(network.config, TrainSettings()).values():
        losses |= objective(output, targets)
    sum(losses.values()).backward()
    assert not [n for n, p in network.named_parameters() if p.requires_grad and p.grad is None]
    output_size = network.get_output_size(LIGHTNESS)
    assert predict_ab(network, LIGHTNESS, CAPTIONS).shape == (2, *output_size, 2)
    expected = [
        torch.nn.functional.binary_cross_entropy_with_logits(
            occm[row, :n, :n] + np.log(100), pairs[row, :n, :n], pos_weight=torch.tensor(100)
        )
        for occm in output.caption_attention.occms
        for row, n in enumerate((7, 2))
    ]
    assert ("occm" in losses) == bool(expected) == ablation.get("decoupling", True)
    if expected:
        torch.testing.assert_close(losses["occm"], torch.stack(expected).mean())


def test_adding_caption_modules_preserves_the_predictions(tiny_model, tmp_path):
    base = ModelDirectory.open(parse_location(tiny_model))
    keys = {"preset": "lcoder-light", "text_depth": 1}
    spec = build_initial_spec(keys, create_tiny_spec().prior, base.spec)
    extended = write_initial_model(parse_location(tmp_path), spec, base, True, TrainSettings())
    actual = predict_ab(load_network(extended), LIGHTNESS, CAPTIONS)
    torch.testing.assert_close(actual, predict_ab(load_network(base), LIGHTNESS))


def test_a_zero_base_lr_scale_trains_only_the_caption_modules():
    trainer = create_trainer("lcoder-light", base_lr_scale=0)
    assert trainer.parameters and all(name.startswith("language.") for name in trainer.parameters)


def test_a_caption_without_pairs_gives_the_base_prediction():
    network = create_tiny_network("lcoder-light")
    network.language.occm.bias.data[:] = -100
    actual = predict_ab(network, LIGHTNESS, CAPTIONS)
    network.language = None
    torch.testing.assert_close(actual, predict_ab(network, LIGHTNESS))


def test_grounding_learns_to_locate_nouns_and_routes_their_colors():
    torch.manual_seed(0)
    features, word_vectors, grounding = torch.randn(6, 16), torch.randn(6, 8), Grounding(16, 8, 4)
    optimizer, objective = torch.optim.Adam(grounding.parameters(), 0.02), GroundingObjective()
    patch_indices = torch.tensor([0, 1, 5]).expand(8, -1)
    noun_indices = torch.tensor([0, 1, -1]).expand(8, -1)  # -1 marks an unlabeled patch
    targets = Targets(None, None, patch_indices, noun_indices=noun_indices)
    for _ in range(60):
        nouns = torch.rand(8, 6).argsort(dim=1)  # the noun that each patch shows
        result = grounding(features[nouns], word_vectors[nouns[:, :2]])
        output = TrainingOutput(None, None, None, CaptionAttention(None, [], [], result), None)
        optimizer.zero_grad()
        objective(output, targets)["grounding"].backward()
        optimizer.step()
    log_maps = grounding.eval()(features[None], word_vectors[None, [4, 2]]).log_maps
    assert log_maps[0].argmax(dim=0).tolist() == [4, 2]
    occm = torch.tensor([[[0.0, 1.0], [1.0, 0.0]]])
    bias, _ = grounding.route_colors(log_maps, occm, word_vectors[None, [4, 2]])
    torch.testing.assert_close(bias[0, [4, 2]].exp(), occm[0], atol=0.01, rtol=0)
