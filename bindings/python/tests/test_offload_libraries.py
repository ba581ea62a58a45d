"""`offload` of the models that other libraries make, quantize and change."""

import functools
import itertools

import pytest

torch = pytest.importorskip("torch")

from offloading import (  # noqa: E402
    BUDGETS,
    Stack,
    is_streamed,
    least,
    twins,
)
from offloading import late_link as late_link  # noqa: E402
from pinpool.torch import offload  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def test_generate_of_a_transformers_model(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
    llama = transformers.LlamaConfig(vocab_size=300, tie_word_embeddings=True, **sizes)
    t5 = transformers.T5Config(vocab_size=300, d_model=32, d_ff=64, num_layers=2, decoder_start_token_id=0)
    for make in (
        lambda: transformers.LlamaForCausalLM(llama),
        lambda: transformers.T5ForConditionalGeneration(t5),
    ):
        model, resident, _ = twins(lambda make=make: make().eval(), device)
        handle, prompt = offload(model, device), torch.randint(3, 300, (2, 7), device=device)
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        ours, theirs = (
            torch.stack(m.generate(prompt.to(m.device), **options).logits) for m in (model, resident)
        )
        assert torch.equal(ours, theirs) and handle.stats()["peak"] <= handle.stats()["budget"]


def test_a_diffusers_model(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1}
    model, resident, _ = twins(lambda: diffusers.UNet2DModel(16, **sizes).eval(), device)
    handle, noise = offload(model, device), torch.rand(2, 3, 16, 16, device=device)
    assert all(torch.equal(model(noise, step).sample, resident(noise, step).sample) for step in (1, 500))
    assert handle.stats()["peak"] <= handle.stats()["budget"] and model.device == resident.device


def torchao_int8(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def torchao_float8(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Float8WeightOnlyConfig())


def quanto(model):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights=library.qint8), library.freeze(model)


def replacing(make):
    def quantize(model):
        for layer, name in itertools.product(model.layers, ["up", "down"]):
            setattr(layer, name, make(getattr(layer, name)))

    return functools.update_wrapper(quantize, make)


@replacing
def bitsandbytes_4(old):
    new = pytest.importorskip("bitsandbytes").nn.Linear4bit(*old.weight.shape, quant_type="nf4")
    new.support_avx512bf16_for_cpu = False
    return new.load_state_dict(old.state_dict()) and new


@replacing
def bitsandbytes_8(old):
    new = pytest.importorskip("bitsandbytes").nn.Linear8bitLt(*old.weight.shape, has_fp16_weights=False)
    return new.load_state_dict(old.state_dict()) and new


@replacing
def gguf(old):
    format, utils = pytest.importorskip("gguf"), pytest.importorskip("diffusers.quantizers.gguf.utils")
    new, kind = (
        utils.GGUFLinear(*old.weight.shape, compute_dtype=torch.float32),
        format.GGMLQuantizationType.Q8_0,
    )
    new.weight = utils.GGUFParameter(
        torch.from_numpy(format.quantize(old.weight.numpy(), kind)), quant_type=kind
    )
    return new


def layerwise_casting(model):
    pytest.importorskip("diffusers.hooks").apply_layerwise_casting(
        model, torch.float8_e4m3fn, torch.float32, ()
    )


@pytest.mark.parametrize("is_moved_first", [False, True])
@pytest.mark.parametrize(
    "quantize",
    [torchao_int8, torchao_float8, quanto, bitsandbytes_4, bitsandbytes_8, gguf, layerwise_casting],
)
def test_quantized_weights_stream_and_count_at_their_real_size(device, quantize, is_moved_first):
    def make():
        quantize(model := Stack(8, 512).eval())
        return model.to(device) if is_moved_first else model

    (model, resident, _), x, one_byte_each = (
        twins(make, device),
        torch.rand(32, 512, device=device),
        2 * 512 * 512,
    )
    handle = offload(model, device)
    assert all(torch.equal(each(x), resident(x)) for each in (model, model, model.to(device)))
    figures = handle.stats()
    assert figures["peak"] <= figures["budget"] < 2.3 * one_byte_each < 4 * one_byte_each < figures["pinned"]
    assert figures["uploaded"] == 3 * figures["pinned"]
    handle.remove()
    assert all(each.device.type == "cpu" for each in model.state_dict().values())
    assert offload(model, device, "1GiB").stats()["pinned"] == 0 and torch.equal(model(x), resident(x))


def test_every_leaf_of_a_quantized_weight_that_stays_is_counted(device):
    torchao_int8(holder := Stack(1, 512))
    model, table = Stack(), holder.layers[0].up.weight
    alone = least(model, device)
    model.register_buffer("table", table)
    leaves = [getattr(table, name) for name in table.__tensor_flatten__()[0]]
    assert len(leaves) > 1 and least(model, device) - alone == sum(it.nbytes for it in leaves)


def test_a_conversion_that_replaces_only_one_leaf_of_a_quantized_weight(device):
    model, resident, _ = twins(lambda: (bitsandbytes_4(made := Stack(4, 512).eval()), made)[1], device)
    flipped = lambda it: it.data.flip(0) if it.dtype == torch.uint8 else it  # noqa: E731
    offload(model, device), model._apply(flipped), resident._apply(flipped)
    for it in (layer.up.weight for layer in model.layers):
        assert is_streamed(it) and is_streamed(it.quant_state.absmax) and not is_streamed(it.quant_state.code)
    assert torch.equal(model(x := torch.rand(32, 512, device=device)), resident(x))


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes, **options)).eval()


def adapted(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def set_tensor(model):
    name, values = "model.layers.1.mlp.up_proj.weight", torch.rand(256, 64)
    pytest.importorskip("accelerate.utils").set_module_tensor_to_device(model, name, model.device, values)


@BUDGETS
@pytest.mark.parametrize(
    "change",
    [
        adapted,
        lambda model: adapted(model).merge_and_unload(),
        lambda model: model.resize_token_embeddings(120, mean_resizing=False) and None,
        set_tensor,
        layerwise_casting,
    ],
)
def test_other_libraries_may_change_the_model(device, budget, change):
    model, resident, _ = twins(llama, device)
    handle, prompt = offload(model, device, budget(model, device)), torch.arange(9, device=device)[None]
    changed = [(each(prompt), torch.manual_seed(1), change(each) or each)[-1] for each in (model, resident)]
    assert all(torch.equal(*(each(prompt).logits for each in changed)) for _ in range(2))
    assert handle.stats()["peak"] <= handle.stats()["budget"] or change is layerwise_casting


def test_adapters_on_every_linear_layer_leave_the_layers_whole(device):
    model = adapted(llama())
    handle = offload(model, device)
    assert len(handle._arrangement.streamer().stages) <= 6 + 3


def test_a_pipeline_shares_a_budget_and_its_denoiser_comes_first(device):
    diffusers = pytest.importorskip("diffusers")

    def make():
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
        transformer = diffusers.DiTTransformer2DModel(**sizes, in_channels=4, out_channels=8)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        vae = diffusers.AutoencoderKL(**blocks, block_out_channels=(64, 64), layers_per_block=2)
        pipeline = diffusers.DiTPipeline(transformer.eval(), vae.eval(), diffusers.DDIMScheduler())
        return pipeline.set_progress_bar_config(disable=True) or pipeline

    draw = lambda it: it([1], generator=torch.manual_seed(0), num_inference_steps=5, output_type="np").images  # noqa: E731
    pipeline = make()
    handle = offload(pipeline, device, "1.5MiB")
    assert (draw(pipeline) == draw(make().to(device))).all() and pipeline.device.type == device
    assert 0 < handle.stats()["uploaded"] < handle.stats()["pinned"] and handle.stats()["peak"] <= 3 << 19
