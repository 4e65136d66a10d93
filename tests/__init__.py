from tests.support import shapes

shapes.install()  # before anything imports the source
