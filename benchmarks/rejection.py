"""What a digit model rejects: python benchmarks/rejection.py MODEL MNIST FASHION_MNIST"""

import click
import numpy as np

import gpunet


@click.command(help=__doc__)
@click.argument("model_file")
@click.argument("mnist")
@click.argument("fashion")
def main(model_file: str, mnist: str, fashion: str) -> None:
    model, random, shape = gpunet.load(model_file), np.random.default_rng(1), (1000, 28, 28)
    kinds = {
        "MNIST's test digits": gpunet.data.load_test(mnist).inputs,
        "Fashion-MNIST's test pictures": gpunet.data.load_test(fashion).inputs,
        "blank, in every grey": np.arange(256).repeat(784).reshape(-1, 28, 28),
        "uniform noise": random.integers(0, 256, shape),
        "faint Gaussian noise": random.normal(0, 30, shape).clip(0, 255),
        "specks, with a digit's amount of ink": 255 * (random.random(shape) < 0.13),
    }
    for name, pictures in kinds.items():
        print(f"{name}: {model.classify(pictures.astype(np.uint8)).rejected.mean():.2%}")


if __name__ == "__main__":
    main()
