"""Imports one architecture of each family, holds it against PyTorch, and prints the table of docs/from-pytorch.md.

    pip install torchvision timm segmentation-models-pytorch
    python -m tests.peers.architectures [--backend cpu] [--float32] [--processes 8] [NAME...]

Weights are random, and pictures are small where the architecture allows it.
"""

import argparse
import concurrent.futures
import functools
import importlib
import importlib.metadata
import multiprocessing
import sys
import time

import torch

import gocunets_py as gn
from tests.peers import handwritten
from tests.peers.modules import differences, prepared

# A number after a colon is the pictures' size, where that is not 64.
TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3:299 maxvit_t:224
    mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d
    shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2
    fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large r2plus1d_18:32
"""
TIMM = """
    convmixer_768_32 convnextv2_atto cspresnet50 darknet53 dla34 dpn68 eca_nfnet_l0 ecaresnet26t edgenext_xx_small
    efficientvit_b0 ese_vovnet19b_dw fasternet_t0 fastvit_t8 focalnet_tiny_srf gcresnext26ts gernet_s ghostnetv2_100
    hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto inception_resnet_v2:96 inception_v4:96 lcnet_050
    legacy_xception mambaout_femto mixnet_s mobilenetv4_conv_small mobileone_s0 nf_regnet_b0 pnasnet5large
    poolformer_s12 rdnet_tiny repghostnet_050 repvgg_a0 repvit_m0_9 res2net50_26w_4s resnest14d resnetblur18
    resnetv2_50d_evos resnetv2_50x1_bit rexnet_100 selecsls42b seresnet18 skresnet18 starnet_s050 tf_efficientnet_lite0
    tresnet_m xception41
    beit_base_patch16_224 botnet26t_256 cait_xxs24_224 coatnet_nano_rw_224 convit_tiny deit_tiny_distilled_patch16_224
    efficientformerv2_s0 eva02_tiny_patch14_224:56 levit_128s mixer_s32_224 mobilevit_xxs mobilevitv2_050 pit_ti_224
    pvt_v2_b0 swin_tiny_patch4_window7_224 tiny_vit_5m_224 vit_tiny_patch16_224 xcit_nano_12_p16_224
"""
SMP = "Unet UnetPlusPlus MAnet Linknet FPN PSPNet PAN:128 DeepLabV3Plus UPerNet Segformer"
PACKAGES = {"torchvision": TORCHVISION, "timm": TIMM, "segmentation_models_pytorch": SMP}
ALL = [(source, name) for source, names in PACKAGES.items() for name in names.split()]
ALL += [("handwritten", name) for name in handwritten.FAMILIES]


def build(source, entry):
    """The module, and its examples."""
    torch.manual_seed(0)
    if source == "handwritten":
        return handwritten.FAMILIES[entry]()
    (name, _, size), package = entry.partition(":"), importlib.import_module(source)
    shape = (3, size := int(size or 64), size)
    if source == "torchvision":
        extras = {"vit_b_32": {"image_size": size}, "googlenet": {"init_weights": False}}.get(name, {})
        extras |= {"init_weights": False} if name == "inception_v3" else {}
        extras |= (
            {"weights_backbone": None, "aux_loss": name[0] != "l"} if name in dir(package.models.segmentation) else {}
        )
        module = package.models.get_model(name, num_classes=5, **extras)
        shape = (3, 4, size, size) if name in dir(package.models.video) else shape
    elif source == "timm":
        sized = (
            {"img_size": size}
            if package.get_pretrained_cfg(name) and package.get_pretrained_cfg(name).fixed_input_size
            else {}
        )
        module = package.create_model(name, num_classes=5, **sized)
    else:
        module = getattr(package, name)("resnet18", encoder_weights=None, classes=5)
    return module, torch.zeros(2, *shape)


def verdict(source, entry, backend, dtype):
    torch.set_num_threads(1)
    module, *examples = build(source, entry)
    try:
        wrong = differences(prepared(module), *examples, handler=gn.Handler(backend), dtype=dtype)
    except gn.Error as error:
        return "refused" if str(error).startswith("Cannot import") else "wrong", str(error)
    return ("wrong", f"{len(wrong)} arrays: {'; '.join(wrong[:3])}") if wrong else ("match", "")


def reported(case, backend, dtype):
    start = time.perf_counter()
    result, reason = verdict(*case, backend, dtype)
    print(f"{result:8}{case[1]} ({time.perf_counter() - start:.0f} s) {reason}", file=sys.stderr, flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="architectures, or whole sources such as timm (default: all)")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--float32", action="store_true", help="compute in float32, not in float64")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    cases = [case for case in ALL if not options.names or {case[0], case[1].partition(":")[0]} & set(options.names)]
    run = functools.partial(
        reported, backend=options.backend, dtype=torch.float32 if options.float32 else torch.float64
    )
    with concurrent.futures.ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(cases, pool.map(run, cases)))

    print("| Source | Tried | Match | Refused by name | Wrong |\n| --- | ---: | ---: | ---: | ---: |")
    for source in [*dict.fromkeys(source for source, _ in cases), "All"]:
        own = [result for case, result in results.items() if source in (case[0], "All")]
        title = f"{source} {importlib.metadata.version(source)}" if source in PACKAGES else source.capitalize()
        print(
            f"| {title} | {len(own)} | {' | '.join(str(own.count(kind)) for kind in ('match', 'refused', 'wrong'))} |"
        )
    sys.exit("wrong" in results.values())


if __name__ == "__main__":
    main()
