"""Which drafters a decoder's settings and its network give."""

from triptych.engines.native.drafts.drafter import Drafter
from triptych.engines.native.drafts.mtp import MtpDrafter
from triptych.engines.native.drafts.mtp_layer import MtpLayerDrafter
from triptych.engines.native.drafts.text import TextDrafter
from triptych.models.network import Network
from triptych.runtime.devices.device import Device
from triptych.settings import DecoderSettings
from triptych.text.vocabulary import Vocabulary


def make_drafters(settings: DecoderSettings, network: Network, vocabulary: Vocabulary, device: Device) -> list[Drafter]:
    drafters: list[Drafter] = []
    for name in settings.drafters:
        if name == "text":
            drafters.append(TextDrafter(vocabulary.backend, vocabulary.size))
        elif network.has_mtp_layer:
            drafters.append(MtpLayerDrafter(device.is_gpu))
        elif network.has_mtp:
            drafters.append(MtpDrafter(network))
    return drafters
