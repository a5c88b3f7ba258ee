"""Modules as people write them, beyond the model libraries. Each entry of FAMILIES gives one and its examples."""

import torch
import torch.nn.functional as F
from torch import nn


class Module(nn.Module):
    """`forward` as a function of the module and its inputs, and its parts by name."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            plain = torch.is_tensor(part) and not isinstance(part, nn.Parameter)
            self.register_buffer(name, part) if plain else setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def temporal_convolutions():
    def forward(m, x):
        for conv in m.convs:
            x = x + m.drop(F.relu(conv(x)[:, :, : -conv.padding[0]].contiguous()))
        return m.fc(x[:, :, -1])

    normed = nn.utils.parametrizations.weight_norm
    convs = nn.ModuleList(normed(nn.Conv1d(4, 4, 3, padding=2 * d, dilation=d)) for d in (1, 2))
    return Module(forward, convs=convs, drop=nn.Dropout1d(0.2), fc=nn.Linear(4, 3)), torch.zeros(2, 4, 16)


def text_convolutions():
    def forward(m, words):
        x = m.words(words).unsqueeze(1)
        found = [F.relu(conv(x)).squeeze(3) for conv in m.convs]
        return m.fc(torch.cat([F.max_pool1d(y, y.size(2)).squeeze().view(len(words), -1) for y in found], 1))

    convs = nn.ModuleList(nn.Conv2d(1, 4, (n, 6)) for n in (2, 3))
    module = Module(forward, words=nn.Embedding(10, 6, padding_idx=0), convs=convs, fc=nn.Linear(8, 2))
    return module, torch.arange(18).view(2, 9) % 10


def volume_unet():
    def forward(m, x):
        near = m.down(x)
        far = m.middle(F.max_pool3d(near, 2))
        both = [near, m.up(far), F.interpolate(far, size=x.shape[2:], mode="trilinear", align_corners=True)]
        return m.head(torch.cat(both, dim=1))

    def block(inputs, norm):
        return nn.Sequential(nn.Conv3d(inputs, 4, 3, padding=1), norm, nn.PReLU())

    parts = {"down": block(1, nn.InstanceNorm3d(4, affine=True)), "middle": block(4, nn.BatchNorm3d(4))}
    return Module(forward, **parts, up=nn.ConvTranspose3d(4, 2, 2, 2), head=nn.Conv3d(10, 2, 1)), torch.zeros(
        2, 1, 4, 6, 4
    )


def convolutions_then_lstm():
    def forward(m, x):
        _, (h, _) = m.lstm(m.features(x).permute(0, 2, 1))
        return m.fc(torch.cat([h[-2], h[-1]], dim=1))

    features = nn.Sequential(nn.Conv1d(2, 4, 3, padding="same"), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2))
    lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.3)
    return Module(forward, features=features, lstm=lstm, fc=nn.Linear(10, 3)), torch.zeros(2, 2, 12)


def gru_with_attention():
    def forward(m, x):
        states, _ = m.gru(x.transpose(0, 1), torch.zeros(2, x.size(0), 5).to(x))
        weights = torch.softmax(m.score(torch.tanh(states)), dim=0)
        return F.log_softmax(m.fc((weights * states).sum(0)), dim=-1)

    return Module(forward, gru=nn.GRU(3, 5, 2), score=nn.Linear(5, 1), fc=nn.Linear(5, 3)), torch.zeros(2, 6, 3)


def encoder_and_decoder():
    def forward(m, source, target):
        _, (h, c) = m.encoder(source)
        h, c, results = h[0], c[0], source.new_zeros(len(source), target.shape[1], 2)
        for t in range(target.shape[1]):
            h, c = m.decoder(target[:, t], (h, c))
            results[:, t] = m.fc(h)
        return results

    parts = {"encoder": nn.LSTM(3, 4, batch_first=True), "decoder": nn.LSTMCell(2, 4), "fc": nn.Linear(4, 2)}
    return Module(forward, **parts), torch.zeros(2, 5, 3), torch.zeros(2, 3, 2)


def convolutional_lstm():
    def forward(m, frames):
        h = c = frames.new_zeros(frames.size(0), 3, *frames.shape[3:])
        for frame in frames.unbind(1):
            i, f, o, g = m.gates(torch.cat([frame, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h

    return Module(forward, gates=nn.Conv2d(4, 12, 3, padding=1)), torch.zeros(2, 3, 1, 5, 5)


def transformer_encoder():
    def forward(m, words):
        x = m.encoder(m.words(words) * 8**0.5 + m.places[: words.size(1)], src_key_padding_mask=words == 9)
        return m.fc(x.mean(1))

    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, enable_nested_tensor=False
    )
    module = Module(forward, words=nn.Embedding(10, 8), places=torch.randn(20, 8), encoder=encoder, fc=nn.Linear(8, 2))
    return module, torch.arange(12).view(2, 6) % 10


def segnet():
    def forward(m, x):
        y, places = m.pool(m.encoder(x).relu())
        return m.decoder(m.unpool(y, places))

    pools = {"pool": nn.MaxPool2d(2, return_indices=True), "unpool": nn.MaxUnpool2d(2)}
    decoder = nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")
    return Module(forward, encoder=nn.Conv2d(1, 4, 3, padding=1), **pools, decoder=decoder), torch.zeros(2, 1, 6, 6)


def spatial_transformer():
    def forward(m, x):
        grid = F.affine_grid(m.locate(x.flatten(1)).view(-1, 2, 3), x.size(), align_corners=False)
        return m.conv(F.grid_sample(x, grid, align_corners=False))

    return Module(forward, locate=nn.Linear(60, 6), conv=nn.Conv2d(2, 3, 3)), torch.zeros(2, 2, 5, 6)


def spectral_critic():
    normed = nn.utils.parametrizations.spectral_norm
    layers = [normed(nn.Conv2d(1, 4, 4, 2, 1)), nn.LeakyReLU(0.2, inplace=True), nn.Flatten(), normed(nn.Linear(36, 1))]
    return nn.Sequential(*layers), torch.zeros(2, 1, 6, 6)


def siamese():
    def forward(m, a, b):
        a, b = F.normalize(m.tower(a)), F.normalize(m.tower(b))
        return {"similarity": F.cosine_similarity(a, b), "embeddings": (a, b)}

    tower = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ELU(), nn.AdaptiveMaxPool2d(2), nn.Flatten())
    return Module(forward, tower=tower), torch.zeros(2, 1, 7, 7), torch.zeros(2, 1, 7, 7)


FAMILIES = {
    make.__name__: make
    for make in (
        temporal_convolutions,
        text_convolutions,
        volume_unet,
        convolutions_then_lstm,
        gru_with_attention,
        encoder_and_decoder,
        convolutional_lstm,
        transformer_encoder,
        segnet,
        spatial_transformer,
        spectral_critic,
        siamese,
    )
}
