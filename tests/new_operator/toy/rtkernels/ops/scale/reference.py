def scale(args):
    return args.input * args.factor
