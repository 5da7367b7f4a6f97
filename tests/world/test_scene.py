import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from act3d_jax import Camera, Renderer, load_scene
from act3d_jax.errors import Act3dError
from act3d_jax.world.camera import Bounds, Lens
from tests.world.reference import cluttered_room, painted_room, saved

SQUARE = {"vertices": [(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], "faces": [(0, 1, 2), (0, 2, 3)]}


def colours(path):
    return np.concatenate([part.colours for part in load_scene(path).parts]).tolist()


def write_ply(path, vertex_properties, vertices, faces):
    properties = ["float x", "float y", "float z", *vertex_properties]
    header = ["ply", "format ascii 1.0", f"element vertex {len(vertices)}"]
    header += [f"property {entry}" for entry in properties]
    header += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header"]
    path.write_text("\n".join([*header, *vertices, *faces, ""]))
    return path


@pytest.mark.parametrize("suffix", ["ply", "PLY", "obj", "glb"])
def test_a_triangle_has_the_truncated_mean_of_its_vertex_colours(tmp_path, suffix):
    mesh = trimesh.Trimesh(**SQUARE, vertex_colors=[(255, 0, 7), (255, 1, 7), (255, 1, 7), (0, 250, 7)])
    assert colours(saved(mesh, tmp_path / f"square.{suffix}")) == [[255, 0, 7], [170, 83, 7]]


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_face_colours(tmp_path, encoding):
    mesh = trimesh.Trimesh(**SQUARE, face_colors=[(1, 2, 3), (250, 251, 252)])
    assert colours(saved(mesh, tmp_path / "square.ply", encoding=encoding)) == [[1, 2, 3], [250, 251, 252]]


@pytest.mark.parametrize("suffix", ["ply", "obj", "stl", "off", "glb"])
def test_a_mesh_without_colours_is_grey(tmp_path, suffix):
    assert colours(saved(trimesh.Trimesh(**SQUARE), tmp_path / f"square.{suffix}")) == [[178] * 3] * 2


def test_ply_colours_survive_unused_texture_coordinates(tmp_path):
    properties = ["float s", "float t", "uchar red", "uchar green", "uchar blue"]
    vertices = ["9 9 9 0 0 1 1 1", "0 0 0 0 0 30 0 0", "1 0 0 1 0 0 60 0", "0 1 0 0 1 0 0 90"]
    assert colours(write_ply(tmp_path / "uv.ply", properties, vertices, ["3 3 1 2"])) == [[10, 20, 30]]


def test_gltf_vertex_colours_are_tinted_by_the_material(tmp_path):
    mesh = trimesh.Trimesh(
        **SQUARE, visual=TextureVisuals(material=PBRMaterial(baseColorFactor=(255, 0, 51)))
    )
    mesh.visual.vertex_attributes["color"] = np.full((4, 4), 200, np.uint8)
    assert colours(saved(mesh, tmp_path / "tinted.glb")) == [[200, 0, 40]] * 2


def test_obj_material_colour(tmp_path):
    (tmp_path / "paint.mtl").write_text("newmtl paint\nKd 1 0.2 0\n")
    (tmp_path / "a.obj").write_text("mtllib paint.mtl\nusemtl paint\nv 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    assert colours(tmp_path / "a.obj") == [[255, 51, 0]]


def test_gltf_nodes_are_placed_and_turned_to_z_up(tmp_path):
    scene = trimesh.Scene()
    for name, position in (("low", (0, 0, 0)), ("high", (10, 20, 30))):
        transform = trimesh.transformations.translation_matrix(position)
        scene.add_geometry(trimesh.creation.box((2, 4, 6)), node_name=name, transform=transform)
    assert load_scene(saved(scene, tmp_path / "two.glb")).bounds == Bounds((-1, -33, -2), (11, 3, 22))


@pytest.mark.parametrize(("suffix", "eye"), [("glb", (0, -2, 0)), ("obj", (0, 0, 2))])
def test_a_texture_is_shown_upright(tmp_path, suffix, eye):
    quarters = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (9, 99, 199)]], np.uint8)
    # An odd width, whose rows do not fill whole words.
    image = Image.fromarray(quarters.repeat(9, axis=0).repeat(9, axis=1)[:, :17])
    material = PBRMaterial(baseColorTexture=image)
    visual = TextureVisuals(uv=[(0, 0), (1, 0), (1, 1), (0, 1)], material=material)
    scene = load_scene(saved(trimesh.Trimesh(**SQUARE, visual=visual), tmp_path / f"poster.{suffix}"))
    frame = Renderer(Lens(64, 48)).render(scene, Camera(eye, (0, 0, 0)))
    np.testing.assert_array_equal(frame[12::24, 20:45:24], quarters)


def cut_short(encoding):
    return lambda path: path.write_bytes(cluttered_room().export(file_type="ply", encoding=encoding)[:-200])


def without_last_line(path):
    lines = painted_room().export(file_type="ply", encoding="ascii").splitlines()
    path.write_bytes(b"\n".join(lines[:-1]))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "not a file"),
        (lambda path: path.touch(), "Cannot read"),
        (lambda path: path.write_text("<html>Not found</html>"), "Cannot read"),
        (cut_short("binary"), "cut short"),
        (cut_short("ascii"), "Cannot read"),
        (without_last_line, "fewer faces"),
        (lambda path: trimesh.PointCloud(np.eye(3)).export(path), "point cloud"),
        (lambda path: write_ply(path, [], ["0 0 0", "1 0 0", "0 nan 0"], ["3 0 1 2"]), "not finite"),
        (lambda path: write_ply(path, [], ["0 0 0", "1 0 0", "0 1 0"], ["3 0 1 3"]), "names a vertex"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, write, cause):
    write(tmp_path / "kitchen.ply")
    with pytest.raises(Act3dError, match=cause) as raised:
        load_scene(tmp_path / "kitchen.ply")
    assert "kitchen.ply" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "triangles", "extents", "colour"),
    [
        ("3rscan_bathroom/mesh.refined.v2.rot.ply", 35_013, (3.17, 2.23, 2.61), None),
        ("phone_room.glb", 27_560, (6.99, 5.73, 2.56), None),
        ("office_chairs.ply", 122_881, (8.15, 5.78, 5.08), None),
        ("formats/platonic_shelf_ascii.ply", 80, (13.49, 2.32, 2.32), (178, 178, 178)),
        ("formats/suzanne.ply", 968, (2.73, 1.97, 1.70), (178, 178, 178)),
        ("formats/fixed_top.ply", 4_772, (120, 10, 120), (51, 102, 177)),
    ],
)
def test_real_files(sample_scenes, name, triangles, extents, colour):
    scene = load_scene(sample_scenes / name)
    assert sum(len(part.faces) for part in scene.parts) == triangles
    assert scene.bounds.extents == pytest.approx(extents, abs=0.006)
    if colour:
        assert scene.parts[0].texture is None
        assert (scene.parts[0].colours == colour).all()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("points_emptyface.ply", "point cloud"), ("platonic_shelf_big_endian.ply", "mixes polygon sizes")],
)
def test_real_files_that_cannot_be_rendered(sample_scenes, name, cause):
    with pytest.raises(Act3dError, match=cause):
        load_scene(sample_scenes / "formats" / name)
