"""Jobs on Hugging Face's models, which compute their own loss."""

import copy
import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from support.real_jobs.base import RealJob, own_loss, token_samples


def llama_config():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, initializer_range=0.3, **sizes
    )


def llama():
    import transformers

    return transformers.LlamaForCausalLM(llama_config())


def lora():
    import peft
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        llama().save_pretrained(folder)
        base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])
    return RealJob(peft.get_peft_model(base, config), token_samples(), own_loss)


def prompt_tuning():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return RealJob(peft.get_peft_model(llama(), config), token_samples(), own_loss)


class Preference(nn.Module):
    """DPO. Policy and reference start out equal, so every pair has the same loss at first."""

    def __init__(self):
        super().__init__()
        self.policy = llama()
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)

    def forward(self, input_ids, labels):
        def likelihood(model):
            logits = model(input_ids).logits[:, :-1].mT
            return -F.cross_entropy(logits, labels[:, 1:], reduction="none").sum(1)

        chosen, rejected = (likelihood(self.policy) - likelihood(self.reference)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def chosen_then_rejected(pairs):
    return default_collate([pair[side] for side in (0, 1) for pair in pairs])


def dpo():
    pairs = list(zip(token_samples(), token_samples(), strict=True))
    return RealJob(Preference(), pairs, lambda n, batch: n(**batch), collate=chosen_then_rejected)


def ctc(reduction):
    import transformers

    rates = ("hidden", "activation", "attention", "final")
    config = transformers.Wav2Vec2Config(
        **{f"{name}_dropout": 0 for name in rates},
        conv_dim=(4, 4),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        vocab_size=20,
        num_hidden_layers=1,
        layerdrop=0,
        mask_time_prob=0,
        ctc_loss_reduction=reduction,
    )
    samples = [{"input_values": torch.randn(160), "labels": s["labels"]} for s in token_samples()]
    return RealJob(transformers.Wav2Vec2ForCTC(config), samples, own_loss)


def llava():
    import transformers

    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=2,
        image_size=8,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama_config(), image_token_index=19, image_seq_length=1
    )
    samples = token_samples()
    for sample in samples:
        sample["input_ids"][0], sample["pixel_values"] = 19, torch.randn(3, 8, 8)
    return RealJob(transformers.LlavaForConditionalGeneration(config), samples, own_loss)


def trocr():
    import transformers

    encoder = transformers.ViTConfig(
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=1,
        image_size=8,
        patch_size=4,
    )
    decoder = transformers.TrOCRConfig(
        d_model=8,
        decoder_ffn_dim=8,
        decoder_attention_heads=2,
        vocab_size=20,
        decoder_layers=1,
        dropout=0.0,
        init_std=0.3,
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = 0, 1
    samples = [
        {"pixel_values": torch.randn(3, 8, 8), "labels": s["labels"]} for s in token_samples()
    ]
    return RealJob(transformers.VisionEncoderDecoderModel(config), samples, own_loss)
