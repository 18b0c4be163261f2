import cv2
import pytest

from fire_core.errors import LookoutError
from tests.data.factories import (
    generate_photo,
    read_files,
)
from tests.data.formats.builders import (
    BOTH,
    NAMES,
    generate_photos,
    list_boxes_by_file,
)

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


@pytest.mark.parametrize(
    "table",
    [
        HEADER + "a.jpg,smoke,20,30,40,50\nb.jpg,,,,,\n",
        "\ufeffBoxes\r\n\r\nY max (px);Label;Image;X min;Y min;X max\r\n50,0;Smoke;a.jpg;20;30;40\r\n;;b.jpg\r\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "smoke,20,30,20,20,a.jpg,100,80\nno_smoke,,,,,b.jpg,100,80",
        "file\tx\ty\twidth\theight\tclass_id\tlabel\na.jpg\t20\t30\t20\t20\t7\tsmoke\nb.jpg",
        "image|x_center|y_center|width|height|class\na|0.3|0.5|0.2|0.25|smoke\nb",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,smoke,0.2,0.4,0.375,0.625\nb",
        "a.jpg,20,30,40,50,smoke\nb.jpg,,,,,",
        "name,left,top,right,bottom,seen\na.jpg,20,30,40,50,smoke\nb.jpg",
    ],
    ids=["tensorflow", "spreadsheet", "makesense", "xywh", "centre", "open-images", "retinanet", "own-names"],
)
def test_layouts(tmp_path, table):
    contents = read_files(tmp_path, generate_photos("a.jpg", "b.jpg") | {"boxes.csv": table})
    assert list_boxes_by_file(contents) == {"a.jpg": BOTH[:1], "b.jpg": []} and contents.problems == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (HEADER + "a.jpg,smoke,20,5,30,40,50", "more cells than the header"),
        (HEADER + 'a.jpg,smoke,20,30,"1,040",50', "1,040 may be thousands"),
        ("filename,class,x,y,w,h\na.jpg,smoke,0.5,0.5,0.2,0.2", "may be a centre or corner"),
        ("filename,class,xmin (%),ymin (%),xmax (%),ymax (%)\na.jpg,smoke,10,20,30,40", "in percent"),
        (
            "filename,art,xmin,ymin,xmax,ymax\na.jpg,Qualm,20,30,40,50\na.jpg,Brand,60,10,80,30",
            "--map Brand=CLASS --map Qualm=CLASS",
        ),
        (HEADER + "a.jpg,,20,30,40,50", "'class' is missing"),
        ("filename,a,b,c,d,class\na.jpg,20,30,40,50,smoke", "may hold boxes, but has no header"),
        ((HEADER + "a.jpg,fumée,20,30,40,50").encode("cp1252"), "not UTF-8"),
    ],
)
def test_ambiguous_table_is_refused(tmp_path, table, message):
    with pytest.raises(LookoutError, match=message):
        read_files(tmp_path, {"a.jpg": cv2.resize(generate_photo(0), (1280, 80)), "boxes.csv": table})


def test_ids_in_a_type_column_keep_their_classes(tmp_path):
    table = "filename,type,xmin,ymin,xmax,ymax\na.jpg,0,20,30,40,50\na.jpg,1,60,10,80,30"
    contents = read_files(tmp_path, generate_photos("a.jpg") | NAMES | {"boxes.csv": table})
    assert list_boxes_by_file(contents) == {"a.jpg": BOTH}
