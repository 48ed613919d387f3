def scale(x, gain):
    return {"y": x * gain, "picture": (x * gain).reshape(1, 32, 1)}
