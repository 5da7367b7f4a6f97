"""A room with known colours, and a plain ray cast that shares no code with the renderer."""

import numpy as np
import trimesh

WALLS = {
    (1, 0, 0): (255, 0, 0),
    (-1, 0, 0): (1, 254, 127),
    (0, 1, 0): (10, 20, 250),
    (0, -1, 0): (200, 199, 3),
    (0, 0, 1): (255, 255, 255),
    (0, 0, -1): (64, 33, 7),
}


def painted_room():
    """6 x 8 x 3 m around the origin. Its triangles face outwards, so a camera inside sees their backs."""
    room = trimesh.creation.box((6, 8, 3))
    room.visual.face_colors = [WALLS[tuple(normal)] for normal in room.face_normals.round().astype(int)]
    return room


def cluttered_room(seed=0):
    """Twenty boxes with random vertex colours, in a room that has lost some of its walls."""
    rng = np.random.default_rng(seed)
    shell = trimesh.creation.box((6, 8, 3))
    boxes = [trimesh.Trimesh(shell.vertices, shell.faces[3:])]
    for _ in range(20):
        centre = rng.uniform(-1, 1, 3) * (2.5, 3.5, 1)
        boxes.append(trimesh.creation.box(rng.uniform(0.3, 1.2, 3)).apply_translation(centre))
    room = trimesh.util.concatenate(boxes)
    room.visual.vertex_colors = rng.integers(1, 256, (len(room.vertices), 3))
    return room


def saved(mesh, path, **options):
    mesh.export(path, **options)
    return str(path)


def camera_rows(camera):
    forward = np.subtract(camera.at, camera.eye)
    forward /= np.linalg.norm(forward)
    right = np.cross(forward, (0, 0, 1))
    right = right / np.linalg.norm(right) if right.any() else np.array([1.0, 0, 0])
    return np.array([right, np.cross(forward, right), forward])


def cast(triangles, origin, directions):
    """For each ray, the nearest triangle, and the multiple of the direction that reaches it (inf if none)."""
    edge1, edge2 = triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]
    offset = np.asarray(origin) - triangles[:, 0]
    normal = np.cross(edge1, edge2)
    with np.errstate(all="ignore"):
        determinant = -directions @ normal.T
        u = directions @ np.cross(edge2, offset).T / determinant
        v = directions @ np.cross(offset, edge1).T / determinant
        t = (offset * normal).sum(axis=1) / determinant
        t = np.where((u >= 0) & (v >= 0) & (u + v <= 1) & (t > 0), t, np.inf)
    return t.argmin(axis=1), t.min(axis=1)


def cast_frame(mesh, camera, width, height):
    focal = 500 * width / 640
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, np.arange(height) + 0.5 - height / 2)
    rays = np.stack([x / focal, y / focal, np.ones_like(x)], axis=-1) @ camera_rows(camera)
    triangles = np.asarray(mesh.triangles)
    hits, depth = map(np.array, zip(*(cast(triangles, camera.eye, row) for row in rays), strict=True))
    colours = np.asarray(mesh.visual.vertex_colors)[mesh.faces, :3].mean(axis=1).astype(np.uint8)
    return colours[hits] * np.isfinite(depth)[..., None], depth
