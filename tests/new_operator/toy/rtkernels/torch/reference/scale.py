def scale(input, factor):
    return input * factor
